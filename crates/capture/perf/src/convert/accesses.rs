//! Gives a sample its data: the address, who owned that at the time, and the node that it is on.

use std::sync::Arc;

use coreglass_isa::access::{State, Suspect};
use coreglass_linux::memory;
use coreglass_model::event::{Access, AddressOrigin};
use coreglass_model::units::MILLISECOND;
use coreglass_symbols::data::Owner;
use coreglass_symbols::unwind::{CodeAt, Snapshot};
use foldhash::HashMap;

use super::Converter;
use super::tasks::TaskId;
use crate::record::{Map, RawAccess, RawSample};

const REREAD_INTERVAL_NS: u64 = 100 * MILLISECOND;
/// Caches are emptied at this size, which bounds the recorder's memory.
const MAX_CACHED: usize = 1 << 15;
/// The stack that a function may use below its stack pointer, and is likely to use above.
const NEAR_STACK: (u64, u64) = (128, 2048);

/// How to tell the NUMA node of an address.
#[derive(Clone, Debug, Default)]
pub enum Placement {
    /// There is no way.
    #[default]
    Unknown,
    /// The machine has only this one.
    OneNode(u32),
    /// By asking the kernel about the live process.
    Ask,
    /// By its physical address: the size of a block, and the node of each block.
    Physical(u64, HashMap<u64, u32>),
}

/// What to find out about memory.
#[derive(Default)]
pub struct MemoryOptions {
    /// Addresses are to be computed from registers, as no hardware reports them.
    pub computes: bool,
    /// How to tell nodes.
    pub placement: Placement,
}

pub struct Memory {
    computes: bool,
    placement: Placement,
    /// By module and run-time address.
    suspects: HashMap<(u32, u64), Arc<Suspect>>,
    /// By process and page, for when the process has ended.
    nodes: HashMap<(u32, u64), u32>,
}

impl Converter {
    /// Makes it follow data, from before the first record.
    pub fn follow_memory(&mut self, options: MemoryOptions) {
        let MemoryOptions { computes, placement } = options;
        let (suspects, nodes) = Default::default();
        self.memory = Some(Memory { computes, placement, suspects, nodes });
    }

    pub(super) fn map_data(&mut self, task: TaskId, map: &Map) {
        let data = &mut self.tasks.processes.entry(task.pid).or_default().data;
        let path = map.file.path.to_string_lossy();
        let is_log = path.starts_with(&format!("/memfd:{}", coreglass_heap::NAME));
        let path = if is_log { "[coreglass's allocation log]" } else { &path };
        Arc::make_mut(data).map(map.start..map.end, path, map.accessible);
    }

    /// Reads a live process's mappings from `/proc` if no record has told of one at `address`.
    pub(super) fn ensure_data_mapped(&mut self, task: TaskId, address: u64) {
        let process = self.tasks.processes.entry(task.pid).or_default();
        let is_recent =
            process.data_reread_ns.is_some_and(|last| self.now_ns - last < REREAD_INTERVAL_NS);
        if !self.context.is_live() || is_recent || process.data.is_mapped(address) {
            return;
        }
        process.data_reread_ns = Some(self.now_ns);
        let known = process.data.clone();
        let mut mappings = self.context.procfs.maps(task.tid).unwrap_or_default();
        mappings
            .retain(|mapping| !known.is_mapped(mapping.start) || !known.is_mapped(mapping.end - 1));
        drop(known);
        mappings.into_iter().for_each(|mapping| self.map_data(task, &mapping.into()));
    }

    /// `thread` is the task's id in the recording.
    pub(super) fn access(&mut self, task: TaskId, thread: u32, raw: &RawSample) -> Option<Access> {
        let computes = self.memory.as_ref()?.computes;
        let pointer = raw.snapshot.as_ref().and_then(|snapshot| snapshot.registers.stack_pointer());
        if let Some(pointer) = pointer {
            self.ensure_data_mapped(task, pointer);
            let data = &mut self.tasks.processes.entry(task.pid).or_default().data;
            Arc::make_mut(data).note_stack(thread, pointer);
        }
        let mut access = match (raw.access, &raw.snapshot) {
            (Some(fields), _) => reported(fields)?,
            _ if !computes => return None,
            _ if raw.in_kernel => Access::default(),
            (None, Some(snapshot)) => self.computed(task, snapshot),
            (None, None) => {
                Access { origin: AddressOrigin::Unrecoverable.into(), ..Access::default() }
            }
        };
        let owner = match (access.address, access.origin()) {
            (Some(address), _) => self.owner(task, address, &mut access.offset),
            (None, AddressOrigin::ObjectOnly) => Some(Owner::Mapping("[thread-local]".into())),
            (None, _) => None,
        };
        // A goroutine's or a coroutine's stack is only a part of its mapping.
        let is_near_stack = pointer.zip(access.address).is_some_and(|(pointer, address)| {
            address.wrapping_sub(pointer).wrapping_add(NEAR_STACK.0) < NEAR_STACK.0 + NEAR_STACK.1
        });
        let owner = match owner {
            None | Some(Owner::Mapping(_)) if is_near_stack => Some(Owner::Stack(thread)),
            owner => owner,
        };
        let memory = self.memory.as_mut()?;
        if let Some((id, object)) = owner.map(|owner| self.objects.id(&owner)) {
            access.object = id;
            object.into_iter().for_each(|object| self.output.push(object));
        }
        if access.origin() == AddressOrigin::ObjectOnly {
            (access.address, access.offset) = (None, None);
        }
        access.node = memory.node(task, &access, raw.access);
        Some(access)
    }

    fn computed(&mut self, task: TaskId, Snapshot { registers, stack, .. }: &Snapshot) -> Access {
        let process = self.tasks.processes.entry(task.pid).or_default();
        let Some(Memory { suspects, .. }) = &mut self.memory else { return Access::default() };
        if suspects.len() >= MAX_CACHED {
            suspects.clear();
        }
        // The thread may have ended before its process.
        let read_later = &|address, length| match memory::read(task.tid, address, length) {
            nothing if nothing.is_empty() => memory::read(task.pid, address, length),
            bytes => bytes,
        };
        let (arch, sampled) = (registers.arch, registers.instruction);
        let suspect = match process.code_at(sampled) {
            CodeAt::File { key, binary, address } => {
                let read = &|at: u64, length| {
                    let start = at.wrapping_sub(sampled).wrapping_add(address);
                    binary.code(start..start.saturating_add(length as u64)).to_vec()
                };
                // Another process may have the file elsewhere, which moves its globals.
                let suspect = suspects.entry((key, sampled));
                suspect.or_insert_with(|| Arc::new(Suspect::at(arch, sampled, read))).clone()
            }
            // Generated code may change, so nothing is remembered of it.
            _ => Arc::new(Suspect::at(arch, sampled, read_later)),
        };
        let is_mapped =
            &|address| process.data.is_mapped(address) || !read_later(address, 1).is_empty();
        let Some(found) = suspect.locate(&State { registers, stack, read_later, is_mapped }) else {
            return Access::default();
        };
        Access {
            origin: found.origin.into(),
            address: found.address,
            size: found.size,
            reads: found.reads,
            writes: found.writes,
            instruction_step: i32::try_from(found.instruction.wrapping_sub(sampled) as i64)
                .unwrap_or(0),
            stored_nearby: found.stored_nearby,
            ..Access::default()
        }
    }

    fn owner(&mut self, task: TaskId, address: u64, offset: &mut Option<u64>) -> Option<Owner> {
        if (address as i64) < 0 {
            return Some(Owner::Mapping("[kernel]".into()));
        }
        self.ensure_data_mapped(task, address);
        let first = self.tasks.threads.get_mut(&task.pid);
        let first_id = first.as_ref().map_or(0, |thread| thread.description.id);
        let found = self.tasks.processes.get(&task.pid)?.data.find(address, first_id);
        if let Some(first) = first.filter(|_| found.owner == Some(Owner::Stack(first_id))) {
            first.id(&mut self.output);
        }
        *offset = found.offset;
        found.owner
    }
}

/// `None` for a sample that has these fields without being of an access, as perf's may.
fn reported(RawAccess { address, source, latency_cycles, .. }: RawAccess) -> Option<Access> {
    let origin = if address == 0 { AddressOrigin::Unrecoverable } else { AddressOrigin::Hardware };
    (source.reads() || source.writes()).then(|| Access {
        origin: origin.into(),
        address: Some(address).filter(|&address| address != 0),
        reads: source.reads(),
        writes: source.writes(),
        level: Some(source.level().into()),
        latency_cycles: Some(latency_cycles).filter(|&cycles| cycles > 0),
        contended: source.is_contended(),
        data_source: Some(source.0),
        ..Access::default()
    })
}

impl Memory {
    fn node(&mut self, task: TaskId, access: &Access, raw: Option<RawAccess>) -> Option<u32> {
        match &self.placement {
            Placement::Unknown => None,
            Placement::OneNode(node) => {
                (access.object != 0 || access.address.is_some()).then_some(*node)
            }
            Placement::Physical(block_size, nodes) => {
                let address = Some(raw?.physical_address).filter(|&address| address != 0)?;
                nodes.get(&address.checked_div(*block_size)?).copied()
            }
            Placement::Ask => {
                let address = access.address?;
                if self.nodes.len() >= MAX_CACHED {
                    self.nodes.clear();
                }
                let page = (task.pid, address >> 12);
                let now =
                    [task.tid, task.pid].into_iter().find_map(|id| memory::node_of(id, address));
                self.nodes.extend(now.map(|node| (page, node)));
                self.nodes.get(&page).copied()
            }
        }
    }
}
