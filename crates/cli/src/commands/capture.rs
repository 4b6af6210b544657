//! What `record`, `trace` and `guest` do alike: the output file, the summary and the exit status.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use coreglass_analysis::tables::working_set::{self, WorkingSetKey};
use coreglass_analysis::{Profile, Selection};
use coreglass_model::caveat::Caveat;
use coreglass_model::event::Event;
use coreglass_model::units::size;
use coreglass_query::Options;
use coreglass_query::views::Question;
use coreglass_query::{Input, SourceSearch};
use coreglass_recorder::{Error, Listener, Outcome};
use coreglass_render::text::Screen;

use super::DEFAULT_RECORDING;
use crate::destination::Recording;
use crate::terminal;

const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const INTERIM_ROWS: usize = 10;

pub fn not_a_dash(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path == Path::new("-") {
        Err("standard output belongs to the target; name a file")
    } else {
        Ok(path)
    }
}

/// That of a command which has ended, as a shell gives it.
pub fn status_of(exit: coreglass_linux::launch::Exit) -> u8 {
    exit.code.unwrap_or(128 + exit.signal.unwrap_or(0)) as u8
}

/// That of a command which could not be run, if that is the error.
pub fn failure_status(error: &anyhow::Error) -> Option<u8> {
    let Error::Exec { cause, .. } = error.downcast_ref()? else { return None };
    Some(if cause.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE })
}

pub struct Capture<'a> {
    pub output: &'a Path,
    pub quiet: bool,
    /// What to say once the target runs.
    pub greeting: Option<String>,
    /// That of the summary.
    pub options: Options,
}

struct Progress {
    recording: Recording,
    greeting: Option<String>,
}

impl Listener for Progress {
    fn started(&mut self) {
        self.recording.put_in_place();
        self.greeting.iter().for_each(|greeting| terminal::say(greeting));
    }

    fn note(&mut self, text: &str) {
        terminal::say(text);
    }

    fn caveat(&mut self, caveat: &Caveat) {
        terminal::say_caveats(std::slice::from_ref(caveat));
    }

    fn show_working_set(&mut self, events: Vec<Event>) {
        let mut profile = Profile::default();
        events.into_iter().for_each(|event| profile.add(event));
        let selection = Selection::new(&profile, &[]).ok().filter(Selection::has_working_set);
        let table = selection.map(|all| working_set::table(&all, WorkingSetKey::Region));
        let screen = Screen { rows: Some(INTERIM_ROWS), ..terminal::screen_of(&io::stderr()) };
        // In one piece, because the target writes to the same stream.
        let mut text = Vec::new();
        if let Some(table) = &table {
            let _ = coreglass_render::text::write_table(table, screen, &mut text);
        }
        let _ = io::Write::write_all(&mut io::stderr(), &text);
        terminal::say("the working set starts afresh from here");
    }
}

impl Capture<'_> {
    pub fn run(
        self,
        record: impl FnOnce(File, &mut dyn Listener) -> Result<Outcome, Error>,
    ) -> ExitCode {
        ExitCode::from(self.status(record).unwrap_or_else(|error| {
            terminal::complain(&error);
            failure_status(&error).unwrap_or(OWN_FAILURE)
        }))
    }

    fn status(
        self,
        record: impl FnOnce(File, &mut dyn Listener) -> Result<Outcome, Error>,
    ) -> Result<u8> {
        let (recording, output) = Recording::create(self.output)?;
        let mut progress = Progress { recording, greeting: self.greeting.filter(|_| !self.quiet) };
        let Outcome { exit, write_error } = record(output, &mut progress)?;
        let status = exit.map_or(0, status_of);
        let command = exit.map(|_| format!("the command's status was {status}"));
        let was_restored = progress.recording.finish().map_err(|error| match &command {
            Some(command) => error.context(format!("{command}, but recording failed")),
            None => error,
        })?;
        let name = self.output.display();
        if was_restored {
            terminal::say(&format!(
                "{name} was deleted or moved during the run, and has been written again"
            ));
        }
        if let Some(error) = write_error {
            let command = command.map(|command| format!(" ({command})")).unwrap_or_default();
            return Err(error)
                .context(format!("{name} holds only the start of the recording{command}"));
        }
        // The recording is safe by now, so a summary that fails does not change the status.
        if let Some(file) = progress.recording.file().filter(|_| !self.quiet)
            && let Err(error) = summarise(file, self.output, self.options)
        {
            terminal::complain(&error);
        }
        Ok(status)
    }
}

fn summarise(file: &File, shown_as: &Path, options: Options) -> Result<()> {
    let report = Input::of(file.try_clone()?, shown_as).report(
        options,
        Question::SUMMARY,
        &SourceSearch::default(),
    )?;
    let mut text = b"\n".to_vec();
    let screen = terminal::screen_of(&io::stderr());
    coreglass_render::text::write(&report, screen, &mut text)?;
    let argument = if shown_as == DEFAULT_RECORDING {
        String::new()
    } else {
        format!(" {}", shown_as.display())
    };
    let mut views = report.tables.iter().map(|table| table.view);
    let view = views
        .find(|view| ["enclave", "memory", "working-set", "tasks"].contains(view))
        .unwrap_or("functions");
    let closing = format!(
        "Wrote {} ({}). Next: coreglass report{argument} --view {view}",
        shown_as.display(),
        size(file.metadata()?.len())
    );
    text.push(b'\n');
    screen.paragraph(&mut text, "", &closing)?;
    Ok(io::Write::write_all(&mut io::stderr(), &text)?)
}
