//! A folder of Parquet tables. Each has the same columns whatever was recorded, so that the folders
//! of many machines can be queried as one.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::Result;
use coreglass_analysis::{Selection, Sum};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::{Event, Sample};
use coreglass_model::stacks::{Frame, Stack};
use coreglass_model::table::{Cell, Column, Exactness, Report, Unit};
use coreglass_render::caveat::all_words;
use coreglass_render::parquet::Writer;
use foldhash::HashMap;

use super::Destination;
use crate::study::if_any;
use crate::views::{Question, questions};
use crate::{Input, Keeps, Options, SourceSearch, Study};

const COMMON: [Column; 3] =
    [Column::text("recording"), Column::text("host"), Column::of("time", Unit::UnixTime)];
const THREAD: Column = Column::text("thread");
const FUNCTION: Column = Column::text("function");
const MODULE: Column = Column::text("module");
const STACK_ID: Column = Column::id("stack_id");
const SAMPLE_COUNT: Column = Column::count("samples", Exactness::Exact);
const WEIGHT: Column = Column::count("weight", Exactness::Sampled);
const RECORDINGS: [Column; 12] = [
    Column::text("target"),
    Column::text("kernel"),
    Column::text("cpu"),
    Column::text("features"),
    Column::text("method"),
    Column::text("weight_unit"),
    Column::time("duration_ns", Exactness::Measured),
    SAMPLE_COUNT,
    Column::count("instructions", Exactness::Exact),
    Column::count("lost", Exactness::Exact),
    Column::count("threads", Exactness::Exact),
    Column::of("warnings", Unit::Sentence),
];
const STACKS: [Column; 7] =
    [STACK_ID, THREAD, FUNCTION, MODULE, Column::of("stack", Unit::Stack), SAMPLE_COUNT, WEIGHT];
const SAMPLES: [Column; 11] = [
    Column::time("offset_ns", Exactness::Measured),
    Column::id("pid"),
    Column::id("tid"),
    THREAD,
    Column::id("cpu"),
    WEIGHT,
    FUNCTION,
    MODULE,
    Column::text("file"),
    Column::id("line"),
    STACK_ID,
];

/// A folder, and what every row in it starts with.
struct Tables<'p> {
    folder: &'p Path,
    recording: String,
    host: Option<&'p str>,
    started_ns: Option<u64>,
}

impl Tables<'_> {
    fn create(&self, name: &str, columns: &[Column]) -> io::Result<Writer> {
        let file = File::create_new(self.folder.join(name).with_extension("parquet"))?;
        Writer::new(file, &[&COMMON, columns].concat())
    }

    fn row(
        &self,
        offset_ns: u64,
        own: impl IntoIterator<Item = Cell>,
    ) -> impl Iterator<Item = Cell> {
        let time = self.started_ns.map(|ns| Cell::Nanoseconds(ns.saturating_add(offset_ns)));
        [self.recording.as_str().into(), self.host.into(), time.into()].into_iter().chain(own)
    }

    fn write_views(&self, study: &mut Study) -> io::Result<()> {
        for question in questions() {
            let Some((name, columns)) = question.key.exported else { continue };
            let mut writer = self.create(name, columns)?;
            for table in
                if_any(question.ask(study))?.iter().filter_map(|report| report.tables.first())
            {
                for row in &table.rows {
                    writer.push(self.row(
                        0,
                        columns.iter().map(|column| table.cell(row, column.key).clone()),
                    ))?;
                }
            }
            writer.finish()?;
        }
        Ok(())
    }

    fn write_recording(&self, selection: &Selection, heading: &Report) -> io::Result<()> {
        let (session, totals) = (&selection.profile.session, &heading.totals);
        let (features, warnings, weight) = (
            session.features.join(" "),
            all_words(&heading.caveats).join("; "),
            selection.weight(),
        );
        let unit = weight.unit();
        let texts =
            [&session.target, &session.kernel, &session.cpu, &features, &heading.method, unit]
                .map(known);
        let numbers = [
            Some(selection.selected_ns()),
            Some(totals.selected_samples),
            totals.selected_instructions,
            Some(totals.lost),
            Some(totals.threads),
        ];
        let numbers = numbers.map(|number| number.map(Cell::Count).into());
        let mut writer = self.create("recordings", &RECORDINGS)?;
        writer.push(self.row(0, texts.into_iter().chain(numbers).chain([known(&warnings)])))?;
        writer.finish()
    }

    /// One row a stack, so that `samples` can be joined with it. The sums take a pass of their own, as
    /// a compiler's stacks are too many to hold.
    fn write_stacks(&self, study: &mut Study) -> io::Result<()> {
        let mut sums = HashMap::<u64, (Option<u64>, u64)>::default();
        if_any(study.stacks(&mut |stack| {
            let (samples, weight) = sums.entry(stack_id(&stack)).or_default();
            *samples = stack.samples.map(|more| more + samples.unwrap_or(0));
            *weight = weight.saturating_add(stack.weight);
            Ok(())
        }))?;
        let mut writer = self.create("stacks", &STACKS)?;
        if_any(study.stacks(&mut |stack| {
            let id = stack_id(&stack);
            let Some((samples, weight)) = sums.remove(&id) else { return Ok(()) };
            let leaf = stack.frames.first().copied().unwrap_or_default();
            let folded = coreglass_render::folded::join(&Vec::from_iter(stack.names().skip(1)));
            let texts =
                [stack.thread.into(), leaf.name.into(), leaf.module.into(), Cell::Text(folded)];
            let numbers = [samples.map(Cell::Count).into(), Cell::Count(weight)];
            writer.push(self.row(0, [Cell::Count(id)].into_iter().chain(texts).chain(numbers)))
        }))?;
        writer.finish()
    }
}

fn known(text: &str) -> Cell {
    Some(text).filter(|text| !text.is_empty()).into()
}

/// FNV-1a, which is the same on every machine.
fn hash(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

fn stack_id(stack: &Stack) -> u64 {
    hash(stack.names().flat_map(|name| name.bytes().chain([0])))
}

fn sample_cells<'a>(
    selection: &Selection<'a>,
    sample: &Sample,
    frames: &mut Vec<Frame<'a>>,
) -> Option<[Cell; 11]> {
    let (thread, ids) = selection.stack_of(sample, frames)?;
    let (leaf, weight) = (*frames.first()?, sample.weight.max(1));
    Some([
        Cell::Nanoseconds(sample.time_ns),
        ids.map(|thread| Cell::Id(thread.pid)).into(),
        ids.map(|thread| Cell::Id(thread.tid)).into(),
        thread.into(),
        sample.cpu.map(Cell::Id).into(),
        Cell::Count(weight),
        leaf.name.into(),
        leaf.module.into(),
        known(leaf.line.file),
        (leaf.line.number > 0).then_some(Cell::Id(leaf.line.number)).into(),
        Cell::Count(stack_id(&Stack { thread, frames, samples: Some(1), weight })),
    ])
}

/// A folder of tables. A `host` takes the place of the recording's.
pub fn parquet(
    input: &mut Input,
    options: Options,
    host: Option<&str>,
    destination: &dyn Destination,
) -> Result<Vec<Caveat>> {
    // Two parts of one recording must not be joined with one another.
    let part = (options != Options::default())
        .then(|| format!("-{:x}", hash(format!("{options:?}").bytes())));
    input.select(options, Keeps::LEAST, |loaded, selection, input| {
        let (profile, session) = (&loaded.profile, &loaded.profile.session);
        let host = host.or(Some(session.host.as_str()).filter(|name| !name.is_empty()));
        let recording = match session.started_unix_ns {
            Some(ns) => format!("{}-{ns}", host.unwrap_or("unknown")),
            None => format!("{}-{}", host.unwrap_or("unknown"), input.path.display()),
        } + &part.unwrap_or_default();
        let mut caveats = Vec::new();
        destination.folder(&mut |folder| {
            let tables = Tables {
                folder,
                recording: recording.clone(),
                host,
                started_ns: session.started_unix_ns,
            };
            {
                let search = SourceSearch::default();
                let mut study = Study::new(loaded, selection, input, &search);
                let exported = questions().filter(|question| question.key.exported.is_some());
                study.foresee(
                    exported.filter_map(|question| question.key.sum).chain([Sum::Stacks]),
                )?;
                let heading = Question::SUMMARY.ask(&mut study).map_err(io::Error::other)?;
                tables.write_recording(selection, &heading)?;
                tables.write_views(&mut study)?;
                tables.write_stacks(&mut study)?;
                caveats = heading.caveats;
            }
            let (mut writer, mut frames) = (tables.create("samples", &SAMPLES)?, Vec::new());
            let write = |event| match event {
                Event::Sample(sample) if profile.tracing().is_none() => {
                    sample_cells(selection, &sample, &mut frames)
                        .map_or(Ok(()), |cells| writer.push(tables.row(sample.time_ns, cells)))
                }
                _ => Ok(()),
            };
            input.for_each_event(write).map_err(io::Error::other)?;
            writer.finish()
        })?;
        Ok(caveats)
    })
}
