//! The options that concern guests alone.

/// What the user says about a guest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestOptions {
    /// The time of an instruction, in place of the emulator's.
    pub instruction_ps: Option<u64>,
    /// The profile ends once more handlers than this are nested.
    pub max_nesting: Option<u32>,
    /// Tasks by name, each with the nanoseconds that a response may take.
    pub deadlines: Vec<(String, u64)>,
    /// Tasks by name, each with the bytes that its stack may take.
    pub stack_limits: Vec<(String, u64)>,
    /// Tasks by name, each with a function whose every run releases it.
    pub releases: Vec<(String, String)>,
    /// The functions that spin while there is nothing to do.
    pub idle_functions: Vec<String>,
    /// A handler by name, and the nanoseconds from one of its runs to the next.
    pub tick: Option<(String, u64)>,
    /// A timeline has one track for each CPU, and none for contexts.
    pub one_track: bool,
}

impl GuestOptions {
    /// The first option that sets a limit, as it is typed.
    pub fn any_gate(&self) -> Option<&'static str> {
        let gates =
            [(self.deadlines.len(), "--deadline"), (self.stack_limits.len(), "--stack-limit")];
        gates.into_iter().find_map(|(count, name)| (count > 0).then_some(name))
    }

    /// The first option that has been given, as it is typed.
    pub fn any_given(&self) -> Option<&'static str> {
        let options = [
            (!self.releases.is_empty(), "--release"),
            (!self.idle_functions.is_empty(), "--idle"),
            (self.instruction_ps.is_some(), "--mips"),
            (self.tick.is_some(), "--tick"),
            (self.max_nesting.is_some(), "--max-nesting"),
            (self.one_track, "--tracks one"),
        ];
        self.any_gate()
            .or(options.into_iter().find_map(|(is_given, name)| is_given.then_some(name)))
    }
}
