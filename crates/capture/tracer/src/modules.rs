//! The modules that traced processes run. Each file is opened once, however many share it.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::SystemTime;

use coreglass_linux::files::undeleted;
use coreglass_linux::procfs::{Mapping, Procfs};
use coreglass_model::event::{Arch, Content};
use coreglass_recorder::modules::{FileIdentity, Roots, Wanted, generated_module};
use coreglass_symbols::elf::Binary;
use foldhash::HashMap;
use foldhash::quality::RandomState;

use crate::memory::Allocators;
use crate::output::Output;
use crate::space::Trail;
use crate::{Reason, Setup};

/// A program lists them in a section of their own, so that debuggers can avoid them.
pub fn has_restartable_sequences(binary: &Binary) -> bool {
    binary.has_section("__rseq_cs")
}

/// An executable mapping.
pub struct Region {
    pub range: Range<u64>,
    pub changeable: bool,
    pub module: u32,
    /// What to take from a run-time address to get the module's.
    pub bias: u64,
    pub file: Option<Arc<LoadedFile>>,
    /// Why the process must be let go before it runs this.
    pub obstacle: Option<Reason>,
}

/// An ELF file that is mapped.
pub struct LoadedFile {
    pub binary: Arc<Binary>,
    has_restartable_sequences: bool,
    /// The module's addresses of the trigger function.
    pub triggers: Vec<u64>,
    /// The same of the functions that are collected.
    pub collected: Vec<u64>,
    /// They are looked for only if accesses are simulated.
    pub allocators: Allocators,
    /// It is never locked while [`Modules`] is, as a server may ask that for a page's id while it reads this.
    trail: RwLock<Trail>,
    /// How often an address space has come to its code.
    pub users: AtomicU32,
}

impl LoadedFile {
    pub fn trail(&self) -> RwLockReadGuard<'_, Trail> {
        self.trail.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn trail_mut(&self) -> RwLockWriteGuard<'_, Trail> {
        self.trail.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// With the time of modification, which a rebuild changes.
type Identity = (FileIdentity, Option<SystemTime>);

pub struct Modules {
    procfs: Procfs,
    output: Output,
    setup: Setup,
    follows_heap: bool,
    files: HashMap<Identity, (u32, Option<Arc<LoadedFile>>)>,
    roots: Roots,
    /// By two independent hashes, so that the bytes need not be kept.
    contents: HashMap<[u64; 2], u32>,
    hashers: [RandomState; 2],
}

impl Modules {
    pub fn new(procfs: Procfs, output: Output, setup: Setup, follows_heap: bool) -> Self {
        let (files, roots, contents, hashers) = Default::default();
        Self { procfs, output, setup, follows_heap, files, roots, contents, hashers }
    }

    /// All that could be read.
    pub fn files(&self) -> Vec<Arc<LoadedFile>> {
        self.files.values().filter_map(|(_, file)| file.clone()).collect()
    }

    /// Whether any module so far has the trigger function.
    pub fn has_trigger(&self) -> bool {
        self.files.values().flat_map(|(_, file)| file).any(|file| !file.triggers.is_empty())
    }

    /// Opens every file that the process has mapped as code.
    pub fn open_all(&mut self, pid: u32) {
        let mappings = self.procfs.maps(pid).unwrap_or_default();
        mappings
            .iter()
            .filter(|mapping| mapping.executable)
            .for_each(|mapping| drop(self.file(pid, mapping)));
    }

    /// The id under which the recording has these bytes.
    pub fn content(&mut self, bytes: &[u8]) -> u32 {
        let id = self.contents.len() as u32 + 1;
        *self
            .contents
            .entry(self.hashers.each_ref().map(|hasher| hasher.hash_one(bytes)))
            .or_insert_with(|| {
                self.output.write(Content { id, bytes: bytes.to_vec() });
                id
            })
    }

    /// Says what a mapping of thread `tid` is, given an `address` in it at which there is code.
    pub fn region(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        address: u64,
        jit_module: &mut Option<u32>,
    ) -> Region {
        let (range, changeable) = (mapping.start..mapping.end, mapping.changeable);
        let found = self.file(tid, mapping);
        let obstacle = match &found {
            Some((_, Some(file))) if file.has_restartable_sequences => {
                Some(Reason::restartable_sequences(&mapping.path))
            }
            _ if mapping.path.to_string_lossy().starts_with("[uprobes") => Some(Reason::Probed),
            _ => (changeable && !mapping.readable).then_some(Reason::UnreadableCode),
        };
        let Some((module, file)) = found else {
            let module = *jit_module.get_or_insert_with(|| {
                let id = self.output.recording.new_module_id();
                self.output.write(generated_module(id, Arch::X86_64));
                id
            });
            return Region { range, changeable, module, bias: 0, file: None, obstacle };
        };
        file.iter().for_each(|file| _ = file.users.fetch_add(1, Ordering::Relaxed));
        let offset = address - mapping.start + mapping.offset;
        let in_module = file.as_ref().and_then(|file| file.binary.address_of_offset(offset));
        Region {
            range,
            changeable,
            module,
            bias: address.wrapping_sub(in_module.unwrap_or(offset)),
            file,
            obstacle,
        }
    }

    /// The module of a mapped file, and the file if it can be read. `None` for generated code.
    pub fn file(&mut self, tid: u32, mapping: &Mapping) -> Option<(u32, Option<Arc<LoadedFile>>)> {
        if mapping.inode == 0 && mapping.path.as_os_str() != "[vdso]" {
            return None;
        }
        let root = &self.roots.of(&self.procfs, tid).unwrap_or_default();
        let file =
            FileIdentity { path: mapping.path.clone(), inode: mapping.inode, build_id: Vec::new() };
        let wanted =
            Wanted { identity: &file, range: mapping.start..mapping.end, root, mapped_at: None };
        let identity = (file.clone(), wanted.modified());
        if let Some(known) = self.files.get(&identity) {
            return Some(known.clone());
        }
        let found = wanted.find(&self.procfs, tid);
        // Shared memory has a name, but what runs from it is generated.
        if found.is_err() && undeleted(&mapping.path).1 && mapping.changeable {
            return None;
        }
        let module = self.output.recording.new_module_id();
        self.output.write(file.module(module, Arch::X86_64, &found));
        let file = found.ok().map(|found| found.binary).map(|binary| LoadedFile {
            has_restartable_sequences: has_restartable_sequences(&binary),
            triggers: self
                .setup
                .trigger
                .iter()
                .flat_map(|trigger| binary.functions_named(&trigger.function))
                .collect(),
            collected: self.setup.collection.entries(&binary),
            allocators: if self.follows_heap {
                Allocators::find(&binary)
            } else {
                Allocators::default()
            },
            trail: Trail::open(binary.cache_file("stops").filter(|_| !self.output.is_in_memory()))
                .into(),
            users: 0.into(),
            binary,
        });
        Some(self.files.entry(identity).or_insert((module, file.map(Arc::new))).clone())
    }
}
