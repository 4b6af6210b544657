//! `record --enclave` on the stand-in runtime. No registry has sgx-perf or a runtime that it runs on.

use coreglass_testkit::{checker, enclave};

use crate::bench::{Bench, medians};

const CALLS: f64 = 5e6;

pub fn cost(bench: &Bench) {
    enclave::build(&bench.scratch, &checker("sgx/include").unwrap());
    let record = |script: &str| {
        let whole = bench
            .time(&format!("./coreglass record -q --enclave ./stopwatch inner ./app 'C {script}'"));
        (bench.usage("inner").cpu_s, whole)
    };
    for (name, script) in [("ecall", format!("{CALLS}*a")), ("ocall", format!("a({CALLS}*x)"))] {
        let [added_s, recorder_s] = medians(7, || {
            let (native, (target_s, whole)) =
                (bench.time(&format!("./app 'C {script}'")), record(&script));
            [target_s - native.cpu_s, whole.cpu_s - target_s]
        });
        Bench::row(&format!("ns added to an {name}"), added_s * 1e9 / CALLS, None);
        Bench::row("the recorder's own ns a call, on another CPU", recorder_s * 1e9 / CALLS, None);
    }
    for millions in [1, 50] {
        let (_, whole) = record(&format!("{millions}000000*a"));
        Bench::row(&format!("peak MiB for {millions} million calls"), whole.peak_mib, None);
    }
    for (name, script) in [
        ("one ocall an ecall", "500000*a(w1 x)"),
        ("500,000 ocalls an ecall", "2*a(500000*(w1 x))"),
    ] {
        record(script);
        Bench::row(&format!("{name}: bytes a call"), bench.size("coreglass.rec") / 1e6, None);
        let [cpu_s, peak_mib] = medians(5, || {
            let usage = bench.time("./coreglass report --view advice");
            [usage.cpu_s, usage.peak_mib]
        });
        Bench::row(&format!("{name}: CPU seconds for advice on a million"), cpu_s, None);
        Bench::row(&format!("{name}: its peak MiB"), peak_mib, None);
    }
}
