//! Decodes a sample record. Its fields are in the order that `perf_event_open(2)` lists them.

use coreglass_linux::perf::abi::{
    Attr, REGS_ABI_64, branch, context, flag, format, kind, misc, sample as field,
};
use coreglass_memory::DataSource;
use coreglass_model::bytes::Cursor;
use coreglass_model::event::{Arch, Cut};
use coreglass_symbols::unwind::{Registers, Snapshot};

use super::Layout;
use crate::record::{Body, RawAccess, RawSample, Record, Skid};

pub fn decode(
    layout: &Layout,
    arch: Arch,
    event_id: u64,
    flags: u16,
    mut fields: Cursor,
) -> Option<Record> {
    let attr = &layout.attr;
    let has = |wanted| attr.sample_type & wanted != 0;
    let mut word = |wanted| if has(wanted) { fields.u64().map(Some) } else { Some(None) };
    word(field::IDENTIFIER)?;
    let address = word(field::IP)?;
    let ids = word(field::TID)?.unwrap_or(0);
    let time_ns = word(field::TIME)?.unwrap_or(0);
    let data_address = word(field::ADDR)?;
    for unused in [field::ID, field::STREAM_ID] {
        word(unused)?;
    }
    let cpu = word(field::CPU)?.map(|cpu| cpu as u32);
    let fixed_period = if attr.has(flag::FREQ) { 1 } else { attr.period };
    let exact = flags & misc::EXACT_IP != 0;
    // Other architectures, and software events, take the request for precision and ignore it.
    let asks_precision = attr.precision() > 0 && attr.kind != kind::SOFTWARE;
    let is_early = exact || asks_precision && matches!(arch, Arch::X86_64 | Arch::X86);
    let has_user_stack = has(field::CALLCHAIN)
        && (has(field::STACK_USER) || !attr.has(flag::EXCLUDE_CALLCHAIN_USER));
    let mut sample = Box::new(RawSample {
        source: layout.source,
        event_id,
        address: address.unwrap_or(0),
        in_kernel: flags & misc::CPUMODE_MASK == misc::KERNEL,
        exact,
        skid: if is_early { Skid::Interrupt } else { Skid::None },
        weight: word(field::PERIOD)?.unwrap_or(fixed_period),
        cpu,
        without_snapshot: if has_user_stack { Cut::Whole } else { Cut::NotRecorded },
        ..RawSample::default()
    });
    if has(field::READ) {
        sample.counts = read_counts(attr, &mut fields)?;
    }
    if has(field::CALLCHAIN) {
        let length = fields.u64()?;
        split_chain(fields.u64s(length)?, &mut sample);
    }
    if has(field::RAW) {
        let length = fields.u32()?;
        fields.take(length.into())?;
    }
    if has(field::BRANCH_STACK) {
        read_branches(attr, &mut fields, &mut sample)?;
    }
    let mut registers = None;
    if has(field::REGS_USER)
        && let abi @ 1.. = fields.u64()?
    {
        let values = fields.u64s(attr.sample_regs_user.count_ones().into())?;
        let own = match arch {
            _ if abi == REGS_ABI_64 => arch,
            Arch::X86_64 | Arch::X86 => Arch::X86,
            _ => Arch::Other,
        };
        registers = Registers::from_perf(own, attr.sample_regs_user, values);
    }
    if has(field::STACK_USER)
        && let size @ 1.. = fields.u64()?
    {
        let copy = fields.take(size)?;
        let stack = copy.get(..usize::try_from(fields.u64()?).ok()?)?;
        let stopped_early = stack.len() < copy.len();
        sample.snapshot =
            registers.map(|registers| Snapshot { registers, stack: stack.to_vec(), stopped_early });
    }
    let has_kernel_chain = has(field::CALLCHAIN) && !attr.has(flag::EXCLUDE_CALLCHAIN_KERNEL);
    if is_early && sample.in_kernel && has_kernel_chain && sample.kernel_chain.is_empty() {
        // The thread was back in user mode by the time of the interrupt.
        (sample.user_chain, sample.snapshot, sample.without_snapshot) =
            (Vec::new(), None, Cut::Skid);
    }
    if let Some(address) = data_address.filter(|_| has(field::DATA_SRC)) {
        sample.access = Some(read_access(attr, arch, address, &mut fields)?);
    }
    Some(Record { time_ns, pid: ids as u32, tid: (ids >> 32) as u32, body: Body::Sample(sample) })
}

fn read_access(attr: &Attr, arch: Arch, address: u64, fields: &mut Cursor) -> Option<RawAccess> {
    let has = |wanted| attr.sample_type & wanted != 0;
    let word = |fields: &mut Cursor, wanted| if has(wanted) { fields.u64() } else { Some(0) };
    // The upper half of the newer field has the instruction's latencies.
    let latency_cycles = word(fields, field::WEIGHT | field::WEIGHT_STRUCT)? as u32;
    let source = DataSource::of_sample(fields.u64()?, attr, arch);
    word(fields, field::TRANSACTION)?;
    if word(fields, field::REGS_INTR)? != 0 {
        fields.u64s(attr.sample_regs_intr.count_ones().into()).map(drop)?;
    }
    Some(RawAccess {
        address,
        source,
        latency_cycles,
        physical_address: word(fields, field::PHYS_ADDR)?,
    })
}

/// Gives those of a group, if they say whose they are.
fn read_counts(attr: &Attr, fields: &mut Cursor) -> Option<Vec<(u64, u64)>> {
    let count = |mask: u64| (attr.read_format & mask).count_ones() as usize;
    let members = if count(format::GROUP) == 1 { fields.u64()? } else { 1 };
    let per_member = 1 + count(format::ID | format::LOST);
    let times = count(format::TOTAL_TIME_ENABLED | format::TOTAL_TIME_RUNNING);
    let words = fields.u64s(members.checked_mul(per_member as u64)?.checked_add(times as u64)?)?;
    if count(format::GROUP | format::ID) < 2 {
        return Some(Vec::new());
    }
    let words = Vec::from_iter(words.skip(times));
    Some(words.chunks_exact(per_member).map(|member| (member[1], member[0])).collect())
}

fn split_chain(chain: impl Iterator<Item = u64>, sample: &mut RawSample) {
    let mut owner = if sample.in_kernel { context::KERNEL } else { context::USER };
    for address in chain {
        match owner {
            _ if address >= context::MAX => owner = address,
            context::KERNEL => sample.kernel_chain.push(address),
            context::USER => sample.user_chain.push(address),
            _ => {}
        }
    }
}

/// Intel's branch records can hold the open calls, which then serve as the user chain.
fn read_branches(attr: &Attr, fields: &mut Cursor, sample: &mut RawSample) -> Option<()> {
    let has = |wanted| attr.branch_sample_type & wanted != 0;
    let count = fields.u64()?;
    fields.u64s(has(branch::HW_INDEX).into()).map(drop)?;
    let entries: Vec<u64> = fields.u64s(count.checked_mul(3)?)?.collect();
    fields.u64s(if has(branch::COUNTERS) { count } else { 0 }).map(drop)?;
    if has(branch::CALL_STACK)
        && let Some(&callee) = entries.get(1)
    {
        if sample.skid == Skid::Interrupt {
            sample.skid = Skid::BranchRecords;
        }
        let is_own = !sample.in_kernel && sample.skid == Skid::None;
        let innermost = if is_own { sample.address } else { callee };
        // One past each call's first byte, as a return address is one past its last.
        let calls = entries.iter().step_by(3).map(|call| call.wrapping_add(1));
        sample.user_chain = [innermost].into_iter().chain(calls).collect();
    }
    Some(())
}
