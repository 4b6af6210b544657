//! Every caveat, under its effect.
//!
//! A recording stores a caveat as JSON, and reports give its kind. So never rename a variant or a
//! field, and make any new field an `Option`. A `cause` or a `fix` is a phrase from the system or
//! from `doctor`, which is shown and never looked into.

use serde::{Deserialize, Serialize};

use super::{Axis, Effect, Ended, Nameless, RuntimeFault, StackRemedy, Unmeasured, Unused};
use crate::event::{Cut, LossCause, Toolchain};
use crate::flow::Gap;

macro_rules! caveats {
    ($($effect:ident: [$($(#[$doc:meta])+ $kind:ident $({ $($field:ident: $sort:ty),+ })?,)+])+) => {
        /// Something that the reader of an answer must know, with the facts that its words need.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        #[allow(missing_docs)] // A field is what its name says.
        pub enum Caveat {
            $($($(#[$doc])+ $kind $({ $($field: $sort),+ })?,)+)+
            /// One that came as a sentence: from the enclave hook, or from a recording's notice.
            Worded { kind: Kind, text: String },
            /// One that holds for just this one of two recordings.
            In { recording: String, caveat: Box<Caveat> },
        }

        /// Which caveat it is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Kind {
            $($($(#[$doc])+ $kind,)+)+
            /// A sentence of no known kind, which is taken to mean the worst.
            Unknown,
            /// The enclave hook missed calls or events.
            EnclaveEventsMissing,
            /// The enclave hook's count of pages is off.
            EnclavePagesDoubtful,
            /// An enclave could not be made.
            EnclaveFailed,
            /// The enclave hook's settings are wrong or unused.
            EnclaveSettings,
        }

        impl Caveat {
            /// Which caveat it is.
            pub fn kind(&self) -> Kind {
                match self {
                    $($(Self::$kind { .. } => Kind::$kind,)+)+
                    Self::Worded { kind, .. } => *kind,
                    Self::In { caveat, .. } => caveat.kind(),
                }
            }
        }

        impl Kind {
            /// What such a caveat does to the figures.
            pub fn effect(self) -> Effect {
                match self {
                    $($(Self::$kind)|+ => Effect::$effect,)+
                    Self::Unknown | Self::EnclaveEventsMissing => Effect::CountsIncomplete,
                    Self::EnclavePagesDoubtful => Effect::DataDoubtful,
                    Self::EnclaveFailed => Effect::Hint,
                    Self::EnclaveSettings => Effect::Selection,
                }
            }
        }
    };
}

caveats! {
    CountsIncomplete: [
        /// The recording has no closing event.
        Unfinished { end_ns: u64 },
        /// Chunks failed their checksums.
        DamagedBytes { bytes: u64 },
        /// The file ends inside a chunk.
        CutBytes { bytes: u64 },
        /// Records are of kinds that this version does not know.
        UnknownRecords { records: u64 },
        /// Records could not be decoded.
        MalformedRecords { records: u64 },
        /// Whole chunks were taken out of the file, or put in.
        Miscounted { written: u64, read: u64 },
        /// The gzip data around the file stops short.
        GzipDamaged { cause: String },
        /// A perf.data file stops short.
        PerfDataCut,
        /// A perf.data file was never closed.
        PerfDataUnclosed,
        /// A perf.data file stops making sense.
        PerfDataDamaged,
        /// An emulator's trace stops short.
        EmulatorTraceCut,
        /// An enclave log has no closing note.
        EnclaveLogUnclosed,
        /// Records never reached the recording.
        Lost { cause: LossCause, count: u64 },
        /// Time in the kernel was not sampled.
        KernelUnsampled { share: f64, system_ns: u64 },
        /// A cgroup's members were attached to one by one.
        LaterMembersMissing { cause: String },
        /// Descendants of the target refused perf events.
        ProcessesUnsampled { count: u64, pid: u32, cause: String },
        /// Other users' processes may not be watched.
        OwnProcessesOnly { cause: String, fix: String },
        /// A process may not be watched.
        ProcessLeftOut { pid: u32, cause: String },
        /// A process could not be traced, from the start or from some time on.
        Untraced { name: Option<String>, pid: u32, from_ns: Option<u64>, cause: String },
        /// Every thread was let go early, because coreglass could not serve them.
        Abandoned { at_ns: u64, cause: String },
        /// Processes were still running when the command ended.
        Outlived { name: String, pid: u32, others: u64 },
        /// Instructions had to run where they are.
        Untranslated { instructions: u64, first: u64 },
        /// A thread got no buffer for Intel PT.
        ThreadUntraced { cause: String },
        /// The target ended during `--delay`.
        DelayNotOver,
        /// The recording reached `--max-size`.
        SizeLimit { bytes: u64, at_ns: Option<u64> },
        /// One of the recorder's threads died.
        RecorderFailed,
        /// Context switches were lost, so Intel PT packets may be another thread's.
        SwitchesLost,
        /// The kernel could not switch Intel PT on, as the CPU was hosting virtual machines.
        TraceSuppressed,
        /// Intel PT leads through files that are not at hand.
        CodeMissing { files: Vec<String> },
        /// A bundle names a file that cannot be read.
        BundleLacksModule { cause: String },
        /// Intel PT is of threads that nothing else tells of.
        UnknownThreads,
        /// Intel PT was limited to some addresses.
        AddressFiltered,
        /// Some of the flow is unknown.
        Gaps { gap: Gap, count: u64 },
        /// A trace has no instruction.
        NothingTraced,
        /// A guest has more threads, or else more blocks, than the plugin keeps.
        GuestTooLarge { in_threads: bool },
        /// A guest ended before `--stop-at`.
        StopNotReached { function: String },
        /// A guest in user mode forked.
        GuestForked { forks: u64 },
        /// More interrupts nested than `--max-nesting` allows.
        NestingLimit { end_ns: u64, most: u64 },
        /// A guest has more tasks and handlers than are kept.
        ContextLimit { end_ns: u64, most: u64 },
        /// An emulator's trace lacks the instructions just before traps.
        TrapsOmitted { traps: u64 },
        /// QEMU's log has no listings of its blocks.
        BlockEndsUnknown,
        /// `--delay` left out the start. Only a gate says this, and those after it.
        Delayed,
        /// Only each thread's last stretch was kept.
        LastStretch,
        /// Recording began after the program did, or ended before it.
        Partial,
        /// Nothing tells how a process ended.
        EndUnknown { name: String, pid: u32 },
        /// The trace does not count the rounds of a `rep` instruction in this function.
        RoundsUncounted { function: String },
    ]
    StacksDoubtful: [
        /// Stacks stop short, so many for each cause.
        CutStacks { share: f64, causes: Vec<(Cut, u64)>, remedy: Option<StackRemedy> },
        /// Samples have no stacks at all.
        NoStacks,
        /// The target's memory may not be read.
        Uninspectable { cause: String, fix: String },
        /// Jumps fitted several frames.
        StackGuessed { jumps: u64 },
        /// Stacks were too deep or too many to keep.
        TreeCut,
        /// A function filter met a trace with no stacks.
        CountsLackStacks,
        /// A guest's resumes fitted several tasks.
        ResumesDoubtful { resumes: u64 },
        /// A guest's returns found an empty stack.
        BareReturns { returns: u64 },
    ]
    NamesMissing: [
        /// Code in one module has no names. The share is of instructions, or else of samples.
        Unnamed { share: f64, is_traced: bool, module: String, cause: Nameless },
        /// The same of several modules, none of which matters alone.
        UnnamedElsewhere { share: f64, is_traced: bool, modules: u64, example: String },
        /// The functions that a runtime runs could not be read from it.
        RuntimeUnread { language: Toolchain, fault: RuntimeFault },
        /// The thread that reads symbols died.
        SymbolsFailed,
        /// A perf map or a jitdump, or a link on the way to it, is another user's.
        NamesDistrusted { path: String, owner: u32 },
        /// The sections that follow a perf.data file's records are cut or damaged.
        PerfDataHeaderCut,
        /// A guest's code is not that of its ELF file.
        WrongProgram { cause: String },
        /// Enclave calls have no symbols.
        CallsUnnamed,
        /// A debuginfod server failed.
        DebugFileUnfetched { module: String, cause: String },
    ]
    TimesEstimated: [
        /// Intel PT has no times that can be converted.
        NoTimes,
        /// What a timeline's axis is.
        Clock { axis: Axis },
        /// Enclave calls never ended.
        OpenCalls { calls: u64 },
    ]
    SharesRough: [
        /// The target ended during `--delay`.
        EndedBeforeStart,
        /// There are no samples.
        NoSamples,
        /// A perf.data file is from `perf stat record`.
        OnlyCounters,
        /// There are few samples.
        FewSamples { samples: u64 },
        /// Few samples are of loads and stores.
        FewAccesses { samples: u64 },
        /// This share of the time is of threads too brief to be sampled, and is placed by their like.
        BriefThreads { share: f64 },
    ]
    DataDoubtful: [
        /// Heap blocks are known only by their mappings.
        HeapUnfollowed { cause: String },
        /// The allocation hook's log lost entries.
        AllocationsUnlogged { allocations: u64 },
        /// The cache simulator died.
        SimulatorFailed,
        /// The accesses of gathers and scatters were not simulated.
        GathersUnsimulated,
        /// Accesses have no address, which was to be computed or else reported by hardware.
        NoAddress { share: f64, is_computed: bool },
        /// Accesses are to blocks whose site is inferred.
        SitesEstimated { share: f64 },
        /// Accesses are to memory that no allocator was seen to hand out.
        OnlyMappings { share: f64 },
        /// The hardware does not report contention.
        ContentionUnmeasured,
        /// Contended samples are on lines where only one thread was seen.
        LoneContention { samples: u64 },
        /// TLB entries were left in place, for a process that uses soft-dirty bits.
        SoftDirtyBits,
        /// A process's accessed bits cannot be read or cleared.
        PagesUnreadable { cause: String },
        /// A region has huge pages.
        HugePages,
        /// No interval of the working set was completed.
        ShortInterval,
        /// A count of an enclave's pages is an upper bound.
        EnclavePagesAtMost,
        /// A count of an enclave's pages is a lower bound.
        EnclavePagesAtLeast,
    ]
    Fallback: [
        /// A guest's kernel could not be followed.
        KernelUnread { kernel: String, cause: String },
        /// Hardware counters cannot be used.
        Timer { cause: String },
        /// Hardware cannot sample loads and stores.
        ComputedAddresses { cause: String },
        /// Perf events cannot be used.
        Ptrace { cause: String, fix: String },
        /// Hardware cannot sample instructions for `watch`.
        MixFromTimer { cause: String },
        /// Only what ran in functions that match these patterns, or under them, is counted.
        Within { functions: String },
        /// The program has made Callgrind's client requests.
        RegionsMarked,
        /// The kernel allows no higher rate.
        RateLowered { rate_hz: u64 },
        /// The recorder was short of CPU time, and kept only this share of the samples.
        Thinned { share: f64 },
        /// The kernel allows no shorter period.
        PeriodRaised { period_ns: u64 },
        /// The limit on locked memory made buffers small.
        BuffersShrunk { bytes: u64, cause: String, fix: String },
    ]
    Selection: [
        /// `--thread` matches nothing.
        NoSuchThread { wanted: String },
        /// `--function` matches nothing.
        NoSuchFunction { wanted: String },
        /// `--function` is no function's name, but part of these.
        FunctionGuessed { wanted: String, first: String, others: u64 },
        /// The filters leave no sample.
        NothingSelected,
        /// The window of time holds no instruction.
        WindowEmpty,
        /// The working set cannot be filtered by thread or function.
        WholeProcesses,
        /// `--elf` names a file that supplied nothing.
        ElfUnused { path: String, why: Unused },
        /// `--edl` names a file that fits no enclave.
        InterfaceUnused { path: String, cause: String },
        /// Two `--edl` files fit one enclave.
        InterfaceAmbiguous { first: String, second: String, enclave: u32 },
        /// `--tick` names no handler.
        NoSuchHandler { wanted: String },
        /// `--trigger` names no function.
        TriggerUnknown { function: String },
        /// `--trigger` could not be set in every thread.
        TriggerPartlySet { cause: String },
        /// The trace ended before its trigger fired.
        TriggerNotFired,
        /// A guest's boot ROM is left out.
        BootLeftOut { instructions: u64 },
        /// The kernel's part of Intel PT is left out.
        KernelFlowLeftOut,
        /// Each of two recordings' CPUs has these features, which the other lacks.
        FeaturesDiffer { only: Vec<(String, Vec<String>)> },
        /// Two runs ended in these ways.
        EndedDifferently { endings: [(String, Vec<Ended>); 2] },
        /// Lines of two builds are matched by number.
        LinesByNumber,
    ]
    OutputShortened: [
        /// A timeline lacks calls below a floor, which was raised if there is a `budget` of slices.
        ShortCalls { calls: u64, floor_ns: u64, floor_instructions: u64, budget: Option<u64> },
        /// A timeline lacks calls that nest deeper than the viewer shows.
        DeepCalls { calls: u64, depth: u64 },
        /// A timeline lacks short enclave calls.
        ShortEnclaveCalls { calls: u64, floor_ns: u64 },
        /// A timeline lacks marks of exits and page loads.
        MarksDropped { marks: u64 },
        /// A timeline lacks short turns on a guest's CPUs.
        ShortTurns { turns: u64, floor_ns: u64 },
        /// Other tools get only the last version of replaced code.
        CodeReplaced,
    ]
    Hint: [
        /// A runtime was started with these options, so that it would name its code.
        RuntimeAsked { language: Toolchain, options: String },
        /// A timeline may be too large for the viewer.
        ManySlices { slices: u64 },
        /// An export has only some of the stacks that are lighter than this, each standing for others.
        StacksThinned { instructions: u64 },
        /// There are other events to report on.
        OtherEvents { names: Vec<String> },
        /// A file with Intel PT has samples too.
        AlsoSamples,
        /// A file with samples has a hardware trace too, which gave nothing.
        TraceUndecoded { bytes: u64 },
        /// There are enclave calls, and no samples.
        OnlyEnclaveCalls,
        /// The hook saw no enclave.
        NoEnclave,
        /// Something was not measured of an enclave.
        EnclaveUnmeasured { what: Unmeasured, cause: String },
        /// The EPC's size is unknown.
        EpcUnknown,
        /// An interface cannot be narrowed, because filters hide calls or else because some were lost.
        CannotNarrow { is_filtered: bool },
        /// Advice would be fuller with an EDL file.
        NoInterface,
        /// No line was contended.
        NoContention { samples: u64 },
    ]
}
