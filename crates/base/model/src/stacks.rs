//! Call stacks with names, as exports and flame graphs take them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::base_name;

/// The address after a call. It may be in the next line or function, so names are looked up by [`Self::call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReturnAddress(pub u64);

impl ReturnAddress {
    /// An address inside the call.
    pub fn call(self) -> u64 {
        self.0.wrapping_sub(1)
    }
}

/// A place in source code; the default is an unknown one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Line<'a> {
    /// Its path on the machine that built it.
    pub file: &'a str,
    /// From 1.
    pub number: u32,
}

impl fmt::Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.file {
            "" => out.write_str("[no line]"),
            file => write!(out, "{}:{}", base_name(file), self.number),
        }
    }
}

/// One function of one recording, whatever it is called and wherever it is inlined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FunctionId(pub u32);

/// One function of a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame<'a> {
    /// The function.
    pub function: FunctionId,
    /// The shortest name that tells it from its namesakes. It is only for showing.
    pub name: &'a str,
    /// `None` for the root that marks a cut stack, which is no function.
    pub module: Option<&'a str>,
    /// Where in the function it is.
    pub line: Line<'a>,
    /// It is part of the frame after it.
    pub inlined: bool,
}

impl Frame<'_> {
    /// Its line and function, or what is known of them.
    pub fn source(&self) -> String {
        match self.line.file {
            "" => self.name.into(),
            _ => format!("{} in {}", self.line, self.name),
        }
    }
}

/// A stack, and how much ran on top of it. The same one may be given more than once.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'s, 'a> {
    /// Its thread's name.
    pub thread: &'a str,
    /// Innermost first. Those of a trace have no lines.
    pub frames: &'s [Frame<'a>],
    /// How many samples; `None` in a trace.
    pub samples: Option<u64>,
    /// In the recording's [`Weight`].
    pub weight: u64,
}

impl<'a> Stack<'_, 'a> {
    /// The thread, then each function from the root to the leaf.
    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        [self.thread].into_iter().chain(self.frames.iter().rev().map(|frame| frame.name))
    }
}

/// What the weights of stacks measure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Weight {
    /// CPU time, from samples.
    Nanoseconds,
    /// Cycles or another event, by its name, from samples.
    Events(String),
    /// Instructions, exactly.
    Instructions,
}

impl Weight {
    /// The unit's name, for programs.
    pub fn unit(&self) -> &str {
        if *self == Self::Nanoseconds { "nanoseconds" } else { self.name() }
    }

    /// In a word or two.
    pub fn name(&self) -> &str {
        match self {
            Self::Nanoseconds => "CPU time",
            Self::Events(name) => name,
            Self::Instructions => "instructions",
        }
    }
}
