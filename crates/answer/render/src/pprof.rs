//! pprof's gzipped protocol buffer. Its fields repeat, so each is written as soon as it is known.

use std::io::{self, Write};

use coreglass_model::stacks::{Frame, FunctionId, Stack, Weight};
use coreglass_model::table::Report;
use coreglass_model::text::printable;
use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prost::Message;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = 1)]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = 3)]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
    #[prost(uint64, tag = 9)]
    time_ns: u64,
    #[prost(uint64, tag = 10)]
    duration_ns: u64,
    #[prost(uint64, repeated, tag = 13)]
    comments: Vec<u64>,
    #[prost(uint64, tag = 14)]
    default_type: u64,
}

/// A type and its unit, a label and its text, or a function and a line in it.
#[derive(Message)]
struct Pair(#[prost(uint64, tag = 1)] u64, #[prost(uint64, tag = 2)] u64);

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = 1)]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = 2)]
    values: Vec<u64>,
    #[prost(message, repeated, tag = 3)]
    labels: Vec<Pair>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 5)]
    file: u64,
    /// Without it pprof looks for the file, to name the functions itself.
    #[prost(bool, tag = 7)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping: u64,
    /// Innermost first; all but the last are inlined.
    #[prost(message, repeated, tag = 4)]
    lines: Vec<Pair>,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    name: u64,
    #[prost(uint64, tag = 4)]
    file: u64,
    #[prost(uint64, tag = 5)]
    start_line: u64,
}

/// What each stack has.
pub enum Values<'w> {
    /// This weight, which pprof shows unless it is told to show samples.
    Ran(&'w Weight),
    /// Its time off the CPU.
    Waited,
    /// The count and the bytes of the blocks that it allocated, those of the live ones, and its bytes at the peak.
    Allocated {
        /// Which of the five pprof shows unless it is told otherwise.
        shown: usize,
    },
}

/// Writes one profile.
pub struct Writer<'a, W: Write> {
    out: GzEncoder<W>,
    /// It gives the line at which a function is declared, from which Go's compiler counts its calls' lines.
    pub start_line: Box<dyn Fn(FunctionId) -> u32 + 'a>,
    /// Each instruction counts as a sample too.
    is_sampled_in_full: bool,
    pending: Profile,
    strings: HashMap<String, u64>,
    mappings: HashMap<&'a str, u64>,
    functions: HashMap<(&'a str, &'a str), u64>,
    locations: HashMap<Vec<Frame<'a>>, u64>,
}

impl<'a, W: Write> Writer<'a, W> {
    /// The profile is headed by the `program`.
    pub fn new(out: W, values: Values, program: &'a str) -> Self {
        let (pending, strings, mappings, functions, locations) = Default::default();
        let out = GzEncoder::new(out, Compression::fast());
        let (start_line, is_sampled_in_full) = (Box::new(|_| 0), false);
        let mut writer = Self {
            out,
            start_line,
            is_sampled_in_full,
            pending,
            strings,
            mappings,
            functions,
            locations,
        };
        writer.string("");
        writer.mapping(program);
        let types = match values {
            Values::Ran(Weight::Nanoseconds) => vec![("samples", "count"), ("cpu", "nanoseconds")],
            Values::Ran(Weight::Events(name)) => vec![("samples", "count"), (name, "count")],
            Values::Ran(Weight::Instructions) => vec![("instructions", "count")],
            Values::Waited => vec![("off_cpu", "nanoseconds")],
            Values::Allocated { shown } => {
                let names =
                    ["alloc_objects", "alloc_space", "inuse_objects", "inuse_space", "peak_space"];
                writer.pending.default_type = writer.string(names[shown]);
                names
                    .map(|name| (name, if name.ends_with("space") { "bytes" } else { "count" }))
                    .into()
            }
        };
        let types = types.iter().map(|(name, unit)| Pair(writer.string(name), writer.string(unit)));
        writer.pending.sample_types = types.collect();
        writer
    }

    /// Puts a column of samples before a trace's instructions, as Go's compiler takes no profile without.
    pub fn add_samples(&mut self) {
        let samples = Pair(self.string("samples"), self.string("count"));
        self.pending.sample_types.insert(0, samples);
        self.is_sampled_in_full = true;
    }

    fn string(&mut self, text: &str) -> u64 {
        if !self.strings.contains_key(text) {
            self.strings.insert(text.into(), self.strings.len() as u64);
            self.pending.strings.push(printable(text).into());
        }
        self.strings[text]
    }

    fn mapping(&mut self, module: &'a str) -> u64 {
        let (next, file) = (self.mappings.len() as u64 + 1, self.string(module));
        *self.mappings.entry(module).or_insert_with(|| {
            self.pending.mappings.push(Mapping { id: next, file, has_functions: true });
            next
        })
    }

    fn function(&mut self, frame: &Frame<'a>) -> u64 {
        let (next, name, file) = (
            self.functions.len() as u64 + 1,
            self.string(frame.name),
            self.string(frame.line.file),
        );
        *self.functions.entry((frame.name, frame.line.file)).or_insert_with(|| {
            let start_line = (self.start_line)(frame.function).into();
            self.pending.functions.push(Function { id: next, name, file, start_line });
            next
        })
    }

    fn location(&mut self, frames: &[Frame<'a>]) -> u64 {
        if let Some(&id) = self.locations.get(frames) {
            return id;
        }
        let id = self.locations.len() as u64 + 1;
        self.locations.insert(frames.into(), id);
        let mapping = frames[0].module.map_or(0, |module| self.mapping(module));
        let lines = frames
            .iter()
            .map(|frame| Pair(self.function(frame), frame.line.number.into()))
            .collect();
        self.pending.locations.push(Location { id, mapping, lines });
        id
    }

    /// Adds a stack, labelled with its thread.
    pub fn add(&mut self, stack: Stack<'_, 'a>) -> io::Result<()> {
        let samples = stack.samples.or(self.is_sampled_in_full.then_some(stack.weight));
        self.add_values(stack, &Vec::from_iter(samples.into_iter().chain([stack.weight])))
    }

    /// The same with these in place of its weight.
    pub fn add_values(&mut self, stack: Stack<'_, 'a>, values: &[u64]) -> io::Result<()> {
        let locations = stack
            .frames
            .split_inclusive(|frame| !frame.inlined)
            .map(|frame| self.location(frame))
            .collect();
        let values = values.iter().map(|&value| value.min(i64::MAX as u64)).collect();
        let labels = vec![Pair(self.string("thread"), self.string(stack.thread))];
        self.pending.samples.push(Sample { locations, values, labels });
        self.out.write_all(&std::mem::take(&mut self.pending).encode_to_vec())
    }

    /// Ends it with the `heading`'s target, method and warnings as comments.
    pub fn finish(
        mut self,
        heading: &Report,
        started_unix_ns: Option<u64>,
        duration_ns: u64,
    ) -> io::Result<()> {
        let warnings = crate::caveat::all_words(&heading.caveats);
        let comments = [&heading.target, &heading.method].into_iter().chain(&warnings);
        self.pending.comments = comments.map(|text| self.string(text)).collect();
        self.pending.time_ns = started_unix_ns.unwrap_or(0);
        self.pending.duration_ns = duration_ns;
        self.out.write_all(&self.pending.encode_to_vec())?;
        self.out.finish().map(drop)
    }
}
