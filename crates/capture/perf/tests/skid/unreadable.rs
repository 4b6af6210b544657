//! Skid into and out of code whose instructions are not at hand: the kernel's, and missing files'.

use coreglass_linux::perf::abi::{Attr, context, flag, misc, record, sample};
use coreglass_linux::procfs::Procfs;
use coreglass_model::event::{Arch, Cut};
use coreglass_perf::convert::{Converter, FileOrigin};
use coreglass_perf::record::{Body, FileIdentity, Map, Record};
use coreglass_perf::{Decoded, Decoder};
use coreglass_testkit::Scratch;

use crate::file::{THREAD, encode};

const TEXT: u64 = 0xffff_ffff_8100_0000;
const ENTRY: u64 = TEXT + 0x100;
const READ: u64 = TEXT + 0x200;
const COPY: u64 = TEXT + 0x300;
const PROGRAM: u64 = 0x1000;
const LIBRARY: u64 = 0x2000;

/// Its precision is 1, with which the kernel does not mark a sample as exact.
fn stack(sampled: u64, kernel: &[u64], user: &[u64]) -> (Vec<u64>, Cut) {
    let proc = Scratch::default();
    let symbols = [(TEXT, "_text"), (ENTRY, "entry"), (READ, "read"), (COPY, "copy")];
    let lines = symbols.map(|(address, name)| format!("{address:x} T {name}\n"));
    std::fs::write(proc.path("kallsyms"), lines.concat()).unwrap();
    let mut converter =
        Converter::of_file(FileOrigin::default(), Procfs(proc.path("")), Arch::X86_64);
    for (start, path) in [(TEXT, "[kernel.kallsyms]_text"), (PROGRAM, "/a"), (LIBRARY, "/b")] {
        let file = FileIdentity { path: path.into(), ..FileIdentity::default() };
        let (end, offset, in_kernel) = (start + 0x1000, start, start == TEXT);
        let map = Map { start, end, offset, file, in_kernel, executable: true, accessible: true };
        converter.convert(Record { time_ns: 0, pid: 7, tid: 7, body: Body::Map(Box::new(map)) });
    }
    let sample_type = sample::IP | sample::TID | sample::CALLCHAIN;
    let mut decoder = Decoder::new(Arch::X86_64);
    decoder.add_event(Attr { sample_type, flags: 1 << flag::PRECISE_SHIFT, ..Attr::default() }, 1);
    let chain = [&[context::KERNEL], kernel, &[context::USER], user].concat();
    let words = [vec![sampled, THREAD, chain.len() as u64], chain].concat();
    let mode = if sampled >= TEXT { misc::KERNEL } else { misc::USER };
    let Decoded::Record(record) = decoder.decode(&encode(record::SAMPLE, mode, &words)) else {
        panic!("it is no sample")
    };
    converter.convert(record);
    crate::stacks_in(&converter.take_events()).remove(0)
}

#[test]
fn within_the_kernel_its_symbols_tell() {
    let user = [LIBRARY + 2, PROGRAM + 6];
    let callers = vec![READ + 1, ENTRY + 4, LIBRARY + 2, PROGRAM + 5];
    assert_eq!(stack(READ + 1, &[COPY + 3, READ + 9, ENTRY + 5], &user), (callers, Cut::Whole));
    assert_eq!(stack(COPY + 3, &[READ + 9, ENTRY + 5], &user), (vec![COPY + 3], Cut::Skid));
}

#[test]
fn a_system_call_may_begin_or_end_before_the_interrupt() {
    let (user, callers) = ([LIBRARY + 2, PROGRAM + 6], vec![LIBRARY, PROGRAM + 5]);
    assert_eq!(stack(LIBRARY, &[READ, ENTRY + 5], &user), (callers, Cut::Whole));
    assert_eq!(stack(ENTRY + 9, &[], &user), (vec![ENTRY + 9], Cut::Skid));
}

#[test]
fn a_missing_file_is_not_called_by_one_that_it_calls() {
    let later = [LIBRARY + 2, PROGRAM + 6, PROGRAM + 0x81];
    assert_eq!(stack(PROGRAM + 1, &[], &later), (vec![PROGRAM + 1, PROGRAM + 0x80], Cut::Whole));
    assert_eq!(stack(LIBRARY + 2, &[], &later[1..]), (vec![LIBRARY + 2], Cut::Skid));
}
