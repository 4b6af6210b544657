//! Runs coreglass and its peer in turn on the same work, and prints both figures and their ratio.
//!
//! To add a benchmark, write a function that calls [`Bench::row`], and list it in `main`.
#![allow(clippy::unwrap_used)]

mod bench;
mod causes;
mod clients;
mod enclaves;
mod guests;
mod memory;
#[path = "../../tests/cli/trace/recording.rs"]
mod recording;
mod reports;
mod runtimes;
mod sampling;
mod scale;
mod tracing;
mod watching;
mod workloads;

use bench::Bench;

fn main() {
    let benchmarks: [(_, fn(&Bench)); 31] = [
        ("slowdown", sampling::slowdown),
        ("slowdown-xz", sampling::slowdown_of_xz),
        ("crowd", sampling::crowd),
        ("python", runtimes::python),
        ("named", runtimes::named),
        ("cost", sampling::cost),
        ("memory", sampling::memory),
        ("mix", sampling::mix),
        ("ptrace", sampling::ptrace),
        ("trace", tracing::slowdown),
        ("trace-others", tracing::others),
        ("trace-server", tracing::server),
        ("trace-decode", tracing::decoding),
        ("trace-import", tracing::call_tree),
        ("trace-costs", tracing::costs),
        ("gungraun", clients::gungraun),
        ("optimisers", clients::optimisers),
        ("memory-record", memory::slowdown),
        ("memory-trace", memory::simulation),
        ("locks", causes::locks),
        ("heap", causes::heap),
        ("stores", causes::stores),
        ("mix-accuracy", watching::accuracy),
        ("watch", watching::cost),
        ("enclave", enclaves::cost),
        ("guest", guests::cost),
        ("report", reports::of_traces),
        ("report-guest", reports::of_guests),
        ("report-processes", reports::of_short_processes),
        ("page", scale::page),
        ("scale", scale::growth),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let bench = Bench::new().unwrap_or_else(|reason| {
        eprintln!("cannot run: {reason}");
        std::process::exit(1);
    });
    print!("{}", bench.run("echo $(nproc) CPUs: $(lscpu | sed -n 's/^\\(Model name\\|CPU family\\|Model\\): *//p'); uname -sr"));
    for (name, benchmark) in benchmarks {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            Bench::heading(name);
            benchmark(&bench);
        }
    }
}
