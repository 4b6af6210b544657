//! The views of `report`. Each is a file that declares its `VIEW`, and a line in the list here.

mod descriptor;

pub use descriptor::{Key, Matching, Question, View};

macro_rules! views {
    ($($file:ident,)*) => {
        $(pub(crate) mod $file;)*

        /// In the order of `--help`, the default first.
        pub const VIEWS: &[View] = &[$($file::VIEW),*];
    };
}

views! {
    summary,
    functions,
    callers,
    tree,
    annotate,
    processes,
    off_cpu,
    locks,
    mix,
    calls,
    last_calls,
    branches,
    heap,
    memory,
    sharing,
    working_set,
    enclave,
    advice,
    tasks,
    interrupts,
    objects,
}

/// Every view with each of its keys.
pub fn questions() -> impl Iterator<Item = Question> {
    VIEWS.iter().flat_map(View::questions)
}

impl Question {
    /// What is asked by default.
    pub const SUMMARY: Self = summary::VIEW.question();

    /// Whether it asks for the top of every view.
    pub fn is_summary(&self) -> bool {
        self.view.name == summary::VIEW.name
    }
}
