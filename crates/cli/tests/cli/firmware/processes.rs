//! Guests whose processes have programs and address spaces of their own.

use coreglass_testkit::firmware::Board;
use coreglass_testkit::need;

use super::{Bench, assert_calls};

#[test]
fn each_process_is_one_row_and_no_program_takes_anothers_names() {
    let mut bench = need!(Bench::alone(Board::Riscv64, "own_processes.c", ""));
    for (index, name) in ["first", "second", "third"].into_iter().enumerate() {
        let flags =
            format!("-DPROGRAM=in_{name} -DFILL={} -Wl,--defsym=CODE=0x80100000", 1 + 700 * index);
        need!(Board::Riscv64.build_alone("own_processes.c", &flags, &bench.path(name)));
        bench.run(&format!("(head -c 4096 /dev/zero; tail -c +4097 {name}) > {name}.bin"));
        bench.qemu +=
            &format!(" -device loader,file={name}.bin,addr={:#x}", 0x8020_0000 + (index << 16));
    }
    let tasks = bench.guest("--elf first --elf second").report("--view tasks");
    let mut names = tasks.names();
    names.retain(|&name| name != "[idle]");
    names.sort_unstable();
    assert_eq!(names, ["[interrupts]", "first", "process", "reset", "second", "second #2"]);
    assert!(!tasks.warns("resume") && !tasks.warns("not the program"), "{}", tasks.0);
    assert_calls(
        &bench.report("--view functions"),
        &[("in_first", 20), ("in_second", 20), ("swtch", 108)],
    );
    assert_calls(
        &bench.report("--view functions --thread first"),
        &[("in_first", 10), ("in_second", 0)],
    );
    assert!(bench.folded("--thread process").0.iter().all(|(stack, _)| !stack.contains("in_")));
}
