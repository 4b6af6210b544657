//! The words for each caveat: what is missing or doubtful, why, and what to do about it.

mod phrases;

use coreglass_model::caveat::{Caveat, Unmeasured};
use coreglass_model::units::{counted, duration, grouped, percent, size};

/// One sentence, with no capital and no full stop.
pub fn words(caveat: &Caveat) -> String {
    use Caveat as C;
    let skipped =
        |count: &u64, noun, outcome| format!("skipped {}: {outcome}", counted(*count, noun));
    let things = |is_traced: &bool| if *is_traced { "instructions" } else { "samples" };
    match caveat {
        C::Worded { text, .. } => text.clone(),
        C::In { recording, caveat } => format!("{recording}: {}", words(caveat)),

        C::Unfinished { end_ns } => format!("the recording is incomplete and stops after {}: it was cut short, or is still being written", duration(*end_ns)),
        C::DamagedBytes { bytes } => skipped(bytes, "damaged byte", "what they held is missing from this report"),
        C::CutBytes { bytes } => skipped(bytes, "byte", "the file is cut, and was read up to its last whole chunk"),
        C::UnknownRecords { records } => skipped(records, "unknown record", "a newer coreglass may read more"),
        C::MalformedRecords { records } => skipped(records, "malformed record", "the rest was read"),
        C::Miscounted { written, read } => format!("the file is damaged: {} were written, and it has {}", counted(*written, "record"), grouped(*read)),
        C::GzipDamaged { cause } => format!("the gzip data is cut or damaged ({cause}); what came before was read"),
        C::PerfDataCut => "the perf.data file is cut, and was read up to its last whole record".into(),
        C::PerfDataUnclosed => "perf did not close this file, so it has no build ids and may lack its last samples".into(),
        C::PerfDataDamaged => "the perf.data file is damaged, and was read up to the damage".into(),
        C::EmulatorTraceCut => "the trace is cut short or damaged; all that came before was read".into(),
        C::EnclaveLogUnclosed => "the log has no end: the program crashed, was killed, called exec or _exit, or still runs, or the file is cut".into(),
        C::Lost { cause, count } => phrases::loss(*cause, *count),
        C::KernelUnsampled { share, system_ns } => format!("{} of the CPU time ({}) was in the kernel and is left out, as the kernel was not sampled; see coreglass doctor", percent(*share), duration(*system_ns)),
        C::LaterMembersMissing { cause } => format!("processes that were moved into the cgroup after the start are missing, because {cause}"),
        C::ProcessesUnsampled { count, pid, cause } => format!("{} could not be sampled; for process {pid}, {cause}", counted(*count, "program")),
        C::OwnProcessesOnly { cause, fix } => format!("only your own processes are shown, because {cause}; {fix}"),
        C::ProcessLeftOut { pid, cause } => format!("process {pid} is left out, because {cause}"),
        C::Untraced { name, pid, from_ns, cause } => {
            let process = name.as_ref().map_or(format!("process {pid}"), |name| format!("{name} (process {pid})"));
            let from = from_ns.map(|ns| format!(" from {} on", duration(ns))).unwrap_or_default();
            format!("gap: {process} ran untraced{from}, because {cause}")
        }
        C::Abandoned { at_ns, cause } => format!("the recording ends after {}, because {cause}; the target ran on", duration(*at_ns)),
        C::Outlived { name, pid, others } => {
            let others = if *others == 0 { String::new() } else { format!(" and {} more", grouped(*others)) };
            format!("{name} (process {pid}){others} ran on after the command ended, and that is not counted; have the command wait for its children")
        }
        C::Untranslated { instructions, first } => format!("{} could not be translated, and ran untraced; the first is at {first:#x}", counted(*instructions, "instruction")),
        C::TraceSuppressed => "some or all of the flow is missing, because this CPU cannot run Intel PT while it hosts virtual machines; use --engine software".into(),
        C::ThreadUntraced { cause } => format!("a new thread is not traced ({cause})"),
        C::DelayNotOver => "nothing was traced, because the delay had not run out".into(),
        C::SizeLimit { bytes, at_ns } => {
            let when = at_ns.map(|ns| format!(" after {},", duration(ns))).unwrap_or_default();
            format!("tracing stopped{when} at the size limit of {}; --max-size changes it", size(*bytes))
        }
        C::RecorderFailed => "part of the recorder failed, so some flow or some names are missing".into(),
        C::SwitchesLost => "switches were lost, so some packets may be given to the wrong thread; --buffers thread avoids that".into(),
        C::CodeMissing { files } => format!("the trace cannot be followed through {}; give each with --elf", phrases::first_few(files)),
        C::UnknownThreads => "part of the trace is of threads that it says nothing else about, and is left out".into(),
        C::AddressFiltered => "only the code within the address filters was traced, so stacks are partial".into(),
        C::Gaps { gap, count } => format!("the flow has {} ({}); what ran there is not counted, and calls across one have no length", counted(*count, "gap"), gap.cause()),
        C::NothingTraced => "no instruction was traced: the target did not run, or only waited".into(),
        C::GuestTooLarge { in_threads } => format!("the profile ends early, as the guest has too many {}", if *in_threads { "threads" } else { "different blocks of code" }),
        C::StopNotReached { function } => format!("the guest did not reach {function}"),
        C::GuestForked { forks } => format!("only the first process is profiled, and it made {}", counted(*forks, "fork")),
        C::NestingLimit { end_ns, most } => format!("the profile ends at {}, where more than {} nested; see --max-nesting", duration(*end_ns), counted(*most, "interrupt")),
        C::ContextLimit { end_ns, most } => format!("the profile ends at {}, having reached the limit of {} tasks and handlers", duration(*end_ns), grouped(*most)),
        C::TrapsOmitted { traps } => format!("the trace leaves out the last instructions before {}, so those are not counted", counted(*traps, "trap")),
        C::BlockEndsUnknown => "the log does not say where blocks end, so a few instructions too many are counted at interrupts; add in_asm to -d".into(),
        C::Delayed => "--delay left out the start".into(),
        C::LastStretch => "--trigger keeps only the last stretch".into(),
        C::Partial => "recording did not last as long as the program; for firmware, use --stop-at".into(),
        C::EndUnknown { name, pid } => format!("nothing tells how {name} (process {pid}) ended; trace it again with coreglass trace --engine software"),
        C::RoundsUncounted { function } => format!("the rounds of a rep instruction in {function} were not counted; trace it again with coreglass trace --engine software"),

        C::CutStacks { share, causes, remedy } => phrases::cut_stacks(*share, causes, remedy.as_ref()),
        C::NoStacks => "no stacks were recorded, so totals leave out the functions called".into(),
        C::Uninspectable { cause, fix } => format!("blocked stacks and JIT code may be missing, because {cause}; {fix}"),
        C::StackGuessed { jumps } => format!("the stack is uncertain after {}: a longjmp, exception or switch of stacks fitted several frames; counts are exact, but totals and callers may not be", counted(*jumps, "jump")),
        C::TreeCut => "some stacks are too deep or too many to keep, and lack frames where they say [cut]; --function, --from or --until makes them fewer".into(),
        C::CountsLackStacks => "counts have no stacks, so --function leaves out what the function calls".into(),
        C::ResumesDoubtful { resumes } => format!("{} could be of more than one task, as addresses alone do not tell them apart; calls are counted exactly, but one task may have some of another's time", counted(*resumes, "resume")),
        C::BareReturns { returns } => format!("{} found nothing to return from, as when a trace begins after the call; the caller is inferred", counted(*returns, "return")),

        C::Unnamed { share, is_traced, module, cause } => format!("{} of {} have no function name in {module}: {}", percent(*share), things(is_traced), phrases::nameless(cause)),
        C::UnnamedElsewhere { share, is_traced, modules, example } => format!("{} of {} have no function name in {} such as {example}", percent(*share), things(is_traced), counted(*modules, "minor module")),
        C::NamesDistrusted { path, owner } => format!("generated code takes no names from {path}, which belongs to another user ({owner})"),
        C::RuntimeUnread { language, fault } => phrases::runtime_unread(*language, *fault),
        C::SymbolsFailed => "some names and lines are missing: reading symbols failed unexpectedly".into(),
        C::PerfDataHeaderCut => "the end of the perf.data file is cut or damaged, so names may be missing".into(),
        C::BundleLacksModule { cause } => format!("the bundle lacks a module: {cause}; give it with --elf"),
        C::WrongProgram { cause } => format!("{cause}, so names may be wrong or missing; see --elf"),
        C::DebugFileUnfetched { module, cause } => format!("the debug file of {module} could not be fetched: {cause}; see DEBUGINFOD_URLS"),
        C::CallsUnnamed => "calls in brackets have no symbol; --edl FILE names them".into(),

        C::NoTimes => "the trace has no times that can be converted; export with --clock instructions".into(),
        C::Clock { axis } => phrases::clock(*axis).into(),
        C::OpenCalls { calls } => format!("{} had no end in the recording; such calls are counted, but not timed", counted(*calls, "open call")),

        C::EndedBeforeStart => "there are no samples: the target ended before recording began".into(),
        C::NoSamples => "there are no samples: the target hardly ran; try a higher -F, or --view off-cpu".into(),
        C::OnlyCounters => "there are no samples: the file is from perf stat record, and holds only counts; read it with perf stat report, or sample with coreglass record".into(),
        C::FewSamples { samples } => format!("only {}, so shares are rough; record for longer, or with a higher -F", counted(*samples, "sample")),
        C::FewAccesses { samples } => format!("only {samples} of the samples are of loads and stores, so their shares are rough"),
        C::BriefThreads { share } => format!("{} of the time is of threads too brief to be sampled; that time is measured, and their stacks are taken from threads like them", percent(*share)),

        C::HeapUnfollowed { cause } => format!("heap blocks are shown by their mappings, because {cause}"),
        C::AllocationsUnlogged { allocations } => format!("at least {} went unlogged, because the log was full or the process was in another pid namespace", counted(*allocations, "allocation")),
        C::SimulatorFailed => "the cache simulator failed, so some accesses are missing".into(),
        C::GathersUnsimulated => "the accesses of gathers and scatters are not simulated".into(),
        C::NoAddress { share, is_computed } => {
            let cause = if *is_computed { "the instruction had overwritten a register that it needed; trace --memory sees all" } else { "the hardware gave none" };
            format!("{} of the accesses have no recoverable address: {cause}", percent(*share))
        }
        C::SitesEstimated { share } => format!("{} of the accesses are to heap blocks whose site is estimated from sampled allocations", percent(*share)),
        C::OnlyMappings { share } => format!("{} of the accesses are known only by their mapping: that memory did not come from a malloc or new that was seen, as in a static program or one started without LD_PRELOAD", percent(*share)),
        C::ContentionUnmeasured => "contention is not measured, as this hardware does not report it; record with --sampler timer".into(),
        C::LoneContention { samples } => format!("lines on which only one thread was sampled are left out, with {}", counted(*samples, "contended sample")),
        C::SoftDirtyBits => "the working set may read low: a process tracks its own writes by soft-dirty bits, so its TLB entries were left in place".into(),
        C::PagesUnreadable { cause } => format!("the working set of a process is missing or too high, because its smaps or clear_refs in /proc cannot be used ({cause})"),
        C::HugePages => "a region with huge pages is an upper bound, because one touch counts for the whole of a huge page".into(),
        C::ShortInterval => "the run was shorter than half an interval, so the pages are those touched up to the last look before it ended".into(),
        C::EnclavePagesAtMost => "a count is an upper bound where the enclave has huge pages, or shares a mapping".into(),
        C::EnclavePagesAtLeast => "a count is a lower bound after a reset on hardware, where only a page's first touch faults, or where faults were missed".into(),

        C::Timer { cause } => format!("sampled with the timer, because {cause}"),
        C::ComputedAddresses { cause } => format!("sampled with the timer, and addresses computed from registers, because {cause}"),
        C::Ptrace { cause, fix } => format!("sampled through ptrace, which slows system calls, because {cause}; {fix}"),
        C::MixFromTimer { cause } => format!("the mix is estimated from the timer, because {cause}"),
        C::RateLowered { rate_hz } => format!("the rate was lowered to {rate_hz} Hz, which is kernel.perf_event_max_sample_rate"),
        C::Within { functions } => format!("only what ran within {functions} is counted"),
        C::RegionsMarked => "the program marks regions by Callgrind's client requests; --region picks one".into(),
        C::Thinned { share } => format!("{} of the samples were kept and stand for the rest, because the recorder had too little CPU time", percent(*share)),
        C::PeriodRaised { period_ns } => format!("the period was raised to {} ns, the shortest that the kernel allows", grouped(*period_ns)),
        C::BuffersShrunk { bytes, cause, fix } => format!("ring buffers were shrunk to {}, because {cause}; {fix}", size(*bytes)),

        C::NoSuchThread { wanted } => format!("no thread has the id or name {wanted}; --view functions --by thread lists them"),
        C::NoSuchFunction { wanted } => format!("no function that was seen has {wanted} in its name"),
        C::FunctionGuessed { wanted, first, others: 0 } => format!("no function is named {wanted}, so {first} was taken"),
        C::FunctionGuessed { wanted, first, others } => format!("no function is named {wanted}, so {first} and {others} more that contain it were taken"),
        C::NothingSelected => "no samples pass the filters".into(),
        C::WindowEmpty => "no instruction is within --from and --until".into(),
        C::WholeProcesses => "the working set is that of whole processes, whatever --thread and --function say".into(),
        C::ElfUnused { path, why } => format!("{path} was not used: {}", phrases::unused(why)),
        C::InterfaceUnused { path, cause } => format!("{path} is not used, as it fits no enclave: {cause}"),
        C::InterfaceAmbiguous { first, second, enclave } => format!("both {first} and {second} fit enclave {enclave}, and the first was taken"),
        C::KernelUnread { kernel, cause } => format!("tasks are found from addresses alone, and not from the data of {kernel}: {cause}"),
        C::NoSuchHandler { wanted } => format!("no handler is named {wanted}, so --tick is not used; --view interrupts lists them"),
        C::TriggerUnknown { function } => format!("no module has a function named {function}, so the trigger cannot fire; check the name, and that it is not inlined or stripped"),
        C::TriggerPartlySet { cause } => format!("the trigger could not be set everywhere ({cause})"),
        C::TriggerNotFired => "the trigger did not fire; this is the last stretch before tracing ended".into(),
        C::BootLeftOut { instructions } => format!("{} ran before the first of an ELF file, as a boot ROM's do, and are left out", counted(*instructions, "instruction")),
        C::KernelFlowLeftOut => "the trace also holds the kernel's code, which is left out".into(),
        C::FeaturesDiffer { only } => {
            let only = only.iter().map(|(name, features)| format!("only that of {name} has {}", features.join(", ")));
            format!("the two CPUs' features differ, so libraries may have picked other code: {}", Vec::from_iter(only).join("; "))
        }
        C::EndedDifferently { endings } => endings.each_ref().map(|(name, ended)| phrases::ending(name, ended)).join(", but "),
        C::LinesByNumber => "the builds differ, and rows are matched by line number, so a line that has moved shows as two changes".into(),

        C::ShortCalls { calls, floor_ns, floor_instructions, budget } => phrases::short_calls(*calls, *floor_ns, *floor_instructions, *budget),
        C::DeepCalls { calls, depth } => format!("left out {} nested deeper than {depth}, which the viewer drops", counted(*calls, "call")),
        C::ShortEnclaveCalls { calls, floor_ns } => format!("left out {} shorter than {}; --from and --until show every call of a part", counted(*calls, "enclave call"), duration(*floor_ns)),
        C::MarksDropped { marks } => format!("left out the last {} of AEX and page loads", counted(*marks, "mark")),
        C::ShortTurns { turns, floor_ns } => format!("left out {} on a CPU shorter than {}", counted(*turns, "turn"), duration(*floor_ns)),
        C::CodeReplaced => "code was replaced while it ran, and other tools get only the last; they may lose their way before that".into(),

        C::RuntimeAsked { language, options } => format!("{} was started with {options}, so that it names its code; record --no-runtime-options leaves it as it is", phrases::language(*language)),
        C::ManySlices { slices } => format!("{} may be more than the viewer opens; narrow it with --from, --until or --thread", counted(*slices, "slice")),
        C::StacksThinned { instructions } => format!("stacks with fewer than {} in a step of time are sampled; narrow it with --from, --until or --thread to have them all", counted(*instructions, "instruction")),
        C::OtherEvents { names } => format!("--event chooses among the other events: {}", names.join(", ")),
        C::AlsoSamples => "the file also holds samples, which --event shows".into(),
        C::TraceUndecoded { bytes } => format!("the file also holds {} of hardware trace, of which nothing could be decoded", size(*bytes)),
        C::OnlyEnclaveCalls => "there are no samples, only enclave calls; see --view enclave".into(),
        C::NoEnclave => "no enclave was made; the hook sees only programs that link Intel's runtime (libsgx_urts) dynamically, or call ws_init, and that keep LD_PRELOAD".into(),
        C::EnclaveUnmeasured { what, cause } => {
            let what = match what {
                Unmeasured::Exits => "AEX are",
                Unmeasured::Paging => "paging is",
                Unmeasured::Both => "AEX and paging are",
            };
            format!("{what} not measured: {cause}")
        }
        C::EpcUnknown => "the EPC's size is unknown; --epc SIZE sets the working set against one".into(),
        C::CannotNarrow { is_filtered } => format!("there is no advice to narrow the interface, as {}", if *is_filtered { "the filters hide calls" } else { "calls are missing from the recording" }),
        C::NoInterface => "with --edl FILE it also finds user_check pointers, and prints the narrowed interface".into(),
        C::NoContention { samples } => format!("no contended line was found in {} of loads and stores", counted(*samples, "sample")),
    }
}

/// The words for each.
pub fn all_words(caveats: &[Caveat]) -> Vec<String> {
    caveats.iter().map(words).collect()
}
