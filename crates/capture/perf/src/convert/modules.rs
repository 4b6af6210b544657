//! The modules that processes map. Each file is opened once, however many processes share it.

use std::sync::Arc;
use std::time::SystemTime;

use coreglass_linux::files::Root;
use coreglass_model::caveat::RuntimeFault;
use coreglass_model::event::{Module, ModuleKind, Toolchain};
use coreglass_recorder::modules::{Roots, Wanted};
use coreglass_runtimes::Runtime;
use coreglass_symbols::describe::Request;
use coreglass_symbols::elf::Binary;
use foldhash::{HashMap, HashSet};

use super::output::{Frame, Output};
use super::{Context, Origin};
use crate::record::{FileIdentity, Map};

const SWEEP_INTERVAL_NS: u64 = 15 * coreglass_model::units::SECOND;

pub struct LoadedModule {
    pub description: Module,
    pub binary: Option<Arc<Binary>>,
    /// The runtime that it is, if it is one and may be running now.
    pub runtime: Option<Result<Runtime, (Toolchain, RuntimeFault)>>,
    modified: Option<SystemTime>,
}

impl LoadedModule {
    /// The binary, and its own address for the byte at `offset` in its file.
    pub fn locate(&self, offset: u64) -> Option<(&Arc<Binary>, u64)> {
        let binary = self.binary.as_ref()?;
        Some((binary, binary.address_of_offset(offset)?))
    }

    pub fn is_readable(&self) -> bool {
        self.binary.is_some()
    }
}

#[derive(Default)]
pub struct Modules {
    files: HashMap<FileIdentity, Arc<LoadedModule>>,
    /// The ids of those that have been mapped since the last sweep.
    fresh: HashSet<u32>,
    swept_ns: u64,
    pub roots: Roots,
    kernel: Option<Module>,
    /// A file was recorded since this machine last booted, so its kernel addresses still hold.
    same_boot: bool,
}

impl Modules {
    /// The module for a mapped file. `root` is brought up to date if the file has to be found.
    pub fn load(
        &mut self,
        context: &Context,
        output: &mut Output,
        (time_ns, tid, map): (u64, u32, &Map),
        root: &mut Arc<Root>,
    ) -> Arc<LoadedModule> {
        let mut identity = map.file.clone();
        if let Origin::File(origin) = &context.origin
            && identity.build_id.is_empty()
        {
            identity.build_id = origin.build_ids.get(&identity.path).cloned().unwrap_or_default();
        }
        let known = self.files.get(&identity).cloned();
        if let Some(known) = &known
            && (!context.is_live() || (known.is_readable() && !identity.build_id.is_empty()))
        {
            return known.clone();
        }
        if context.is_live()
            && let Some(current) = self.roots.of(&context.procfs, tid)
        {
            *root = current;
        }
        let (range, mapped_at) = (map.start..map.end, context.wall_time(time_ns));
        let wanted = Wanted { identity: &identity, range, root, mapped_at };
        // With no build id, a rebuilt file may have both the path and the inode of the old one.
        let unchanged = |known: &&Arc<LoadedModule>| {
            known.is_readable() && wanted.modified().is_none_or(|time| Some(time) == known.modified)
        };
        if let Some(known) = known.as_ref().filter(unchanged) {
            return known.clone();
        }
        let found = match &context.origin {
            Origin::Live => wanted.find(&context.procfs, tid),
            Origin::File(origin) => origin.find(&wanted),
        };
        if let Some(known) = known.filter(|known| !known.is_readable() && found.is_err()) {
            return known;
        }
        let (binary, modified) =
            found.as_ref().ok().map(|found| (found.binary.clone(), found.modified())).unzip();
        let runtime = binary.as_deref().filter(|_| context.is_live()).and_then(Runtime::find);
        let description = Module {
            is_interpreter: matches!(runtime, Some(Ok(runtime)) if runtime.keeps_calls_apart()),
            read_from: binary
                .as_ref()
                .filter(|binary| context.is_supplied(binary))
                .map(|binary| binary.path().to_string_lossy().into())
                .unwrap_or_default(),
            ..identity.module(output.recording.new_module_id(), context.arch, &found)
        };
        let module =
            Arc::new(LoadedModule { description, binary, runtime, modified: modified.flatten() });
        self.files.insert(identity, module.clone());
        module
    }

    /// Notes that a process has mapped the module.
    pub fn touch(&mut self, module: &LoadedModule) {
        self.fresh.insert(module.description.id);
    }

    /// Lets go of files that nothing has used for a while. Holding one keeps a deleted binary on
    /// the disk and its container's file system mounted.
    pub fn sweep(&mut self, now_ns: u64) {
        if now_ns.saturating_sub(self.swept_ns) >= SWEEP_INTERVAL_NS {
            let fresh = std::mem::take(&mut self.fresh);
            self.files.retain(|_, module| {
                Arc::strong_count(module) > 1 || fresh.contains(&module.description.id)
            });
            self.swept_ns = now_ns;
        }
    }

    /// perf notes the address of one kernel symbol, which shows whether the kernel has moved since.
    pub fn note_kernel_map(&mut self, context: &Context, map: &Map) {
        let symbol = map.file.path.to_str().and_then(|path| path.strip_prefix("[kernel.kallsyms]"));
        if let (Origin::File(origin), Some(symbol)) = (&context.origin, symbol)
            && origin.same_host != Some(false)
        {
            let address = coreglass_symbols::kernel::address_of(&context.procfs, symbol);
            self.same_boot = address.is_ok_and(|address| address == Some(map.offset));
        }
    }

    /// Whether kernel addresses are those of the kernel that runs here, and so get names.
    pub fn names_kernel(&self, context: &Context) -> bool {
        context.is_live() || self.same_boot
    }

    pub fn kernel_frame(&mut self, context: &Context, output: &mut Output, address: u64) -> Frame {
        let is_this_kernel = self.names_kernel(context);
        let kernel = self.kernel.get_or_insert_with(|| Module {
            id: output.recording.new_module_id(),
            path: "[kernel]".into(),
            arch: context.arch.into(),
            kind: ModuleKind::Kernel.into(),
            unreadable: (!is_this_kernel).then(|| "it is not the kernel running here".into()),
            ..Module::default()
        });
        let (frame, new) = output.frame(kernel, address, false);
        // ptrace can tell only that a thread is somewhere in the kernel.
        if new && is_this_kernel && address != 0 {
            output.request(Request::Kernel { module: frame.module, address });
        }
        frame
    }
}
