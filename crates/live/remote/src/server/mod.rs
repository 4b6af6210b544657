//! Answers one debugger, until it goes.

mod btrace;
mod control;
mod files;
mod lldb;
mod monitor;
mod queries;
mod registers;
mod signals;
mod thread_locals;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use coreglass_control::{End, Error, Event, HaltCause, Watch};
use coreglass_linux::signals::{Request, Signals};
use coreglass_linux::system::{News, news_of, wait_readable};
use coreglass_model::bytes::hex;
use coreglass_model::units::SECOND;

use crate::Subject;
use crate::wire::{Incoming, Unframer, frame};

/// Where requests come from, and where replies go.
pub struct Connection(pub File, pub File);

/// An empty one says that the request is unknown.
type Reply = Result<Vec<u8>, Failure>;

enum Failure {
    Malformed,
    Refused(Error),
}

impl<T: Into<Error>> From<T> for Failure {
    fn from(error: T) -> Self {
        Self::Refused(error.into())
    }
}

fn ok<T>(_: T) -> Vec<u8> {
    b"OK".into()
}

fn needed<T>(value: Option<T>) -> Result<T, Failure> {
    value.ok_or(Failure::Malformed)
}

/// What the client has said of itself.
#[derive(Default)]
struct Client {
    features: Vec<String>,
    skips_acknowledgements: bool,
    wants_error_texts: bool,
    is_lldb: bool,
    /// Whether the process is to run on if the connection is lost.
    detaches_on_error: Option<bool>,
}

impl Client {
    fn has(&self, feature: &str) -> bool {
        self.features.iter().any(|offered| offered.strip_suffix('+') == Some(feature))
    }
}

struct Server {
    subject: Subject,
    client: Client,
    /// The thread that registers are of, and the one that an old kind of resume is for.
    selected: (u32, Option<u32>),
    last_event: Event,
    is_running: bool,
    is_over: bool,
    /// What is being read piece by piece, by the request's name for it.
    object: (String, Vec<u8>),
    btrace: btrace::State,
    /// The buffers whose sizes LLDB was last told.
    promised: lldb::Promised,
    files: BTreeMap<u64, File>,
    /// What the debugger is to print.
    console: Vec<u8>,
    /// The watchpoints, each with the number by which the protocol says what it is for.
    watches: Vec<(u8, Watch)>,
}

/// Serves until the client goes or a signal asks to stop. All of a live subject's threads are halted.
///
/// Unless the client has asked otherwise, a process that we started is killed and another runs on.
/// Gives what the protocol had no way to tell the user.
pub fn serve(
    subject: Subject,
    Connection(mut input, mut output): Connection,
    signals: &Signals,
) -> io::Result<Option<String>> {
    let first = subject.threads().first().copied().unwrap_or(0);
    let (client, object, btrace, promised, files) = Default::default();
    let last_event = Event::Halted(first, HaltCause::Signal(libc::SIGTRAP));
    let mut server = Server {
        subject,
        client,
        selected: (first, None),
        last_event,
        is_running: false,
        is_over: false,
        object,
        btrace,
        promised,
        files,
        console: Vec::new(),
        watches: Vec::new(),
    };
    let outcome = server.converse(&mut input, &mut output, signals);
    if let (Subject::Live(session, is_ours), false) = (&mut server.subject, server.is_over)
        && !server.client.detaches_on_error.unwrap_or(!*is_ours)
    {
        session.kill(None);
    }
    let farewell = if let Event::Ended(end @ End::LetGo(_)) = &server.last_event {
        Some(end.to_string())
    } else {
        None
    };
    // The process is free by the time that the client hears so.
    drop(server);
    let outcome = outcome.and_then(|last| output.write_all(&last));
    match outcome {
        Err(error)
            if !matches!(
                error.kind(),
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
            ) =>
        {
            Err(error)
        }
        _ => Ok(farewell),
    }
}

impl Server {
    /// Gives the last reply, which has yet to be sent.
    fn converse(
        &mut self,
        input: &mut File,
        output: &mut File,
        signals: &Signals,
    ) -> io::Result<Vec<u8>> {
        let (mut unframer, mut bytes, mut last) =
            (Unframer::default(), vec![0; 64 << 10], Vec::new());
        loop {
            if let Some(event) = self
                .subject
                .session()
                .ok()
                .filter(|_| self.is_running)
                .and_then(|session| session.attend())
            {
                last = frame(&self.report(event));
                output.write_all(&last)?;
            }
            match self.subject.session() {
                Ok(session) if self.is_running => session.wait(&[input.as_fd(), signals.as_fd()]),
                _ => wait_readable(&[input.as_fd(), signals.as_fd()], 60 * SECOND)?,
            }
            if std::iter::from_fn(|| signals.next_request())
                .any(|request| matches!(request, Request::End { .. }))
            {
                return Ok(Vec::new());
            } else if news_of(input.as_fd()) == News::None {
                continue;
            }
            let length @ 1.. = input.read(&mut bytes)? else { return Ok(Vec::new()) };
            for incoming in bytes[..length].iter().filter_map(|&byte| unframer.take(byte)) {
                let acknowledges = !self.client.skips_acknowledgements;
                match incoming {
                    Incoming::Repeat if acknowledges => output.write_all(&last)?,
                    Incoming::Garbled if acknowledges => output.write_all(b"-")?,
                    Incoming::Packet(_) | Incoming::TooLong if acknowledges => {
                        output.write_all(b"+")?
                    }
                    _ => {}
                }
                let Some(reply) = self.take(incoming) else { continue };
                // A command's output comes in packets of its own, before the reply.
                for part in std::mem::take(&mut self.console).chunks(512) {
                    output.write_all(&frame(format!("O{}", hex(part)).as_bytes()))?;
                }
                last = frame(&reply);
                if self.is_over {
                    return Ok(last);
                }
                output.write_all(&last)?;
            }
        }
    }

    fn take(&mut self, incoming: Incoming) -> Option<Vec<u8>> {
        let reply = match incoming {
            Incoming::Interrupt if self.is_running => return Some(self.interrupt()),
            Incoming::Interrupt | Incoming::Repeat => return None,
            Incoming::Garbled if !self.client.skips_acknowledgements => return None,
            Incoming::Garbled | Incoming::TooLong => Err(Failure::Malformed),
            Incoming::Packet(packet) if self.is_running => self.answer_while_running(&packet),
            Incoming::Packet(packet) => Some(self.answer(&packet)).filter(|_| !self.is_running)?,
        };
        Some(reply.unwrap_or_else(|failure| self.complaint(&failure)))
    }

    /// Older clients of LLDB's start and read traces without stopping the process.
    fn answer_while_running(&mut self, packet: &[u8]) -> Reply {
        if !packet.starts_with(b"j") {
            return Err(Error::Unsupported("the process is running".into()).into());
        }
        self.subject.session()?.pause();
        let reply = self.answer(packet);
        self.subject.session()?.go_on();
        reply
    }

    fn answer(&mut self, packet: &[u8]) -> Reply {
        // Only this one has bytes that are no text.
        if let [b'X', rest @ ..] = packet {
            let colon = needed(rest.iter().position(|&byte| byte == b':'))?;
            return self.write_memory(&String::from_utf8_lossy(&rest[..colon]), &rest[colon + 1..]);
        }
        let text = needed(str::from_utf8(packet).ok())?;
        match packet.first() {
            Some(b'j') => self.lldb_request(text),
            Some(b'q' | b'Q') => self.query(text),
            Some(b'g' | b'G' | b'p' | b'P') => self.register_request(text),
            _ if text.starts_with("vFile:") => self.file_request(&text["vFile:".len()..]),
            _ => self.control_request(text),
        }
    }

    /// Each cause has a number of its own.
    fn complaint(&self, failure: &Failure) -> Vec<u8> {
        let (number, text) = match failure {
            Failure::Malformed => (1, "the packet is malformed or too long".into()),
            Failure::Refused(error) => {
                let number = match error {
                    Error::System(_) => 2,
                    Error::NoSuchThread(_) => 3,
                    Error::AlreadyTraced(_) => 4,
                    Error::NotTraced(_) => 5,
                    Error::UnknownId(_) => 6,
                    Error::BadOffset { .. } => 7,
                    Error::Unsupported(_) => 8,
                };
                (number, error.to_string())
            }
        };
        let detail = if self.client.wants_error_texts {
            format!(";{}", hex(text.as_bytes()))
        } else {
            String::new()
        };
        format!("E{number:02x}{detail}").into()
    }

    fn thread_name(&self, tid: u32) -> String {
        if self.client.has("multiprocess") {
            format!("p{:x}.{tid:x}", self.subject.process_of(tid))
        } else {
            format!("{tid:x}")
        }
    }

    /// A process and a thread. `None` is any, or all.
    fn parse_ids(text: &str) -> Result<[Option<u32>; 2], Failure> {
        let (process, thread) = text
            .strip_prefix('p')
            .map_or(("-1", text), |ids| ids.split_once('.').unwrap_or((ids, "-1")));
        let id = |text| {
            Ok::<_, Failure>(if text == "-1" {
                0
            } else {
                needed(u32::from_str_radix(text, 16).ok())?
            })
        };
        Ok([id(process)?, id(thread)?].map(|id| (id != 0).then_some(id)))
    }

    fn is_among(&self, tid: u32, [process, thread]: [Option<u32>; 2]) -> bool {
        thread.map_or_else(
            || process.is_none_or(|pid| pid == self.subject.process_of(tid)),
            |own| own == tid,
        )
    }

    fn existing_thread(&self, text: &str) -> Result<u32, Failure> {
        let ids = Self::parse_ids(text)?;
        let tid = self.subject.threads().into_iter().find(|&tid| self.is_among(tid, ids));
        Ok(tid.ok_or(Error::NoSuchThread(ids[1].unwrap_or(0)))?)
    }

    /// Makes it the one that registers are of, and its process the one that memory is of.
    fn select(&mut self, tid: u32) {
        let pid = self.subject.process_of(tid);
        self.selected.0 = tid;
        self.subject.session().into_iter().for_each(|session| session.pid = pid);
    }
}
