//! `coreglass serve`.

use std::ffi::OsString;
use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Args, ValueEnum};
use coreglass_analysis::Filter;
use coreglass_control::{Engine, Event, Session, Traces};
use coreglass_linux::launch::Child;
use coreglass_linux::procfs::Procfs;
use coreglass_linux::signals::{Request, Signals};
use coreglass_linux::system::{self, News};
use coreglass_model::units::{SECOND, counted};
use coreglass_query::Input;
use coreglass_remote::{Connection, Replay, Subject};

use crate::address::{admit_own_user, listen, parse_address};
use crate::{terminal, wrong_call};

const EXAMPLES: &str = "\
Examples:
  gdb -ex 'target remote | coreglass serve -- ./app' -ex 'record btrace pt' ./app
  gdb -ex 'target remote | coreglass serve --stores -- ./app' ./app      then: monitor last-write ADDRESS
  coreglass serve --listen 2345 -p 4242      then in lldb: gdb-remote 2345, process trace start
  gdb -ex 'target remote | coreglass serve coreglass.rec' -ex 'record btrace pt'

It serves one client. If that goes without a word, a command is killed and a process runs on.";

#[derive(Args)]
#[command(group = ArgGroup::new("subject").required(true), after_help = EXAMPLES)]
#[command(override_usage = "coreglass serve [OPTIONS] (-- COMMAND... | -p PID | FILE)")]
pub struct Arguments {
    /// A trace whose history to serve
    #[arg(group = "subject")]
    file: Option<PathBuf>,
    /// The command to debug, which is halted at its first instruction
    #[arg(group = "subject", last = true)]
    command: Vec<OsString>,
    /// Debug a running process
    #[arg(short, long, group = "subject", value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Wait for your own user on a port of the loopback address, or at HOST:PORT [default: use standard input and output]
    #[arg(short, long, value_name = "ADDRESS", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Allow an address that other machines can reach, and so give them control of the process
    #[arg(long, requires = "listen")]
    allow_remote: bool,
    /// How to trace
    #[arg(long, value_enum, default_value_t = EngineName::Auto, conflicts_with = "file")]
    engine: EngineName,
    /// Also keep each thread's latest stores, by translation, for `monitor last-write ADDRESS`
    #[arg(long, conflicts_with = "file")]
    stores: bool,
    /// Serve the program of a trace that ran this thread, by id or name [default: the busiest]
    #[arg(long, value_name = "THREAD", value_delimiter = ',', conflicts_with_all = ["command", "pid"])]
    thread: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    /// Intel PT if it can be used, and otherwise software
    Auto,
    /// Intel PT
    Pt,
    /// Binary translation, on any x86-64 machine
    Software,
    /// No history, and full speed
    None,
}

impl EngineName {
    fn choose(self) -> Engine {
        match self {
            Self::Pt => Engine::IntelPt,
            Self::Software => Engine::Software,
            Self::None => Engine::None,
            Self::Auto => {
                let (engine, why) = Engine::best();
                why.iter().for_each(|why| {
                    terminal::say(&format!("{}, so history comes from translation", why.cause))
                });
                engine
            }
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let is_exposed = arguments.listen.is_some_and(|address| !address.ip().is_loopback());
    if is_exposed && !arguments.allow_remote {
        return Err(wrong_call(
            "whoever reaches that address could run anything as you; use a port alone and an SSH tunnel, or add --allow-remote",
        ));
    } else if arguments.listen.is_none() && std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        return Err(wrong_call("standard input is a terminal and no debugger; add --listen PORT"));
    } else if arguments.stores && matches!(arguments.engine, EngineName::Pt | EngineName::None) {
        return Err(wrong_call("--stores needs translation, and so --engine software"));
    }
    let engine = || if arguments.stores { Engine::Stores } else { arguments.engine.choose() };
    let signals = Signals::take_over().context("cannot take over signals")?;
    let listener = arguments.listen.map(listen).transpose()?;
    let streams = listener.is_none().then(system::take_standard_streams).transpose()?;
    let subject = match (&arguments.file, arguments.pid) {
        (Some(file), _) => recorded(file, &arguments.thread)?,
        (None, Some(pid)) => {
            attach(engine(), pid).with_context(|| format!("cannot debug process {pid}"))?
        }
        (None, None) => launch(engine(), &arguments.command, &signals)
            .with_context(|| format!("cannot debug {}", arguments.command[0].to_string_lossy()))?,
    };
    if is_exposed {
        terminal::say(
            "warning: there is no authentication, so whoever connects first can run anything as you",
        );
    }
    let streams = match listener {
        Some(listener) => accept(&listener, &signals)?,
        None => streams,
    };
    match (streams, subject) {
        (Some((input, output)), subject) => {
            let farewell = coreglass_remote::serve(subject, Connection(input, output), &signals)
                .context("the connection failed")?;
            farewell.iter().for_each(|text| terminal::say(text));
        }
        (None, Subject::Live(mut session, true)) => session.kill(None),
        (None, _) => {}
    }
    Ok(())
}

/// `None` if a signal comes first.
fn accept(listener: &TcpListener, signals: &Signals) -> Result<Option<(File, File)>> {
    let address = listener.local_addr()?;
    terminal::say(&format!("listening on {address}"));
    let stream = loop {
        system::wait_readable(&[listener.as_fd(), signals.as_fd()], 60 * SECOND)?;
        let mut requests = std::iter::from_fn(|| signals.next_request());
        if requests.any(|request| matches!(request, Request::End { .. })) {
            return Ok(None);
        } else if system::news_of(listener.as_fd()) == News::None {
            continue;
        }
        let (stream, client) = listener.accept()?;
        match address.ip().is_loopback().then(|| admit_own_user(client, address)) {
            Some(Err(error)) => terminal::complain(&error.context("turned a client away")),
            Some(Ok(())) | None => break stream,
        }
    };
    stream.set_nodelay(true)?;
    let file = File::from(OwnedFd::from(stream));
    Ok(Some((file.try_clone()?, file)))
}

fn recorded(file: &Path, threads: &[String]) -> Result<Subject> {
    if !file.exists() {
        bail!(
            "there is no file {}; make one with coreglass trace, or put -- before a command",
            file.display()
        );
    }
    let filter = Filter { threads: threads.into(), ..Filter::default() };
    let options = coreglass_query::Options { filter, ..Default::default() };
    let trace = coreglass_query::export::packets(&mut Input::open(file, &[])?, options)?;
    terminal::say_caveats(&trace.caveats);
    let (replay, others) = Replay::new(trace).context("it has no such thread")?;
    if others > 0 {
        terminal::say(&format!(
            "the trace has {} too; --thread chooses one",
            counted(others as u64, "other program")
        ));
    }
    Ok(Subject::Recorded(Box::new(replay), Traces::default()))
}

fn attach(engine: Engine, id: u32) -> Result<Subject> {
    let procfs = Procfs::default();
    let pid = procfs.status_number(id, "Tgid").context("it is not running")?;
    let mut session = Session::seize(engine, pid, false).map_err(|error| match error {
        coreglass_control::Error::System(error) => {
            let obstacle = coreglass_recorder::access::attach_obstacle(&procfs, pid, &error);
            anyhow::anyhow!("{}; {}", obstacle.cause, obstacle.fix)
        }
        other => other.into(),
    })?;
    session.halt_on_attaching();
    match session.end() {
        Some(end) => bail!("{end}"),
        None => Ok(Subject::Live(Box::new(session), false)),
    }
}

fn launch(engine: Engine, command: &[OsString], signals: &Signals) -> Result<Subject> {
    if matches!(engine, Engine::Software | Engine::Stores) {
        coreglass_tracer::check_program(&Procfs::default(), &command[0])
            .map_err(|reason| anyhow::anyhow!("{reason}"))?;
    }
    let mut child = Child::suspended(command, &[], signals)?;
    let mut session = Session::seize(engine, child.pid(), true)?;
    child.release()?;
    loop {
        match session.attend() {
            Some(Event::Halted(..)) => return Ok(Subject::Live(Box::new(session), true)),
            Some(Event::Ended(end) | Event::ProcessEnded(_, end)) => {
                child.exec_outcome().transpose()?;
                bail!("{end}")
            }
            None => session.wait(&[]),
        }
    }
}
