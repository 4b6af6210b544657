//! Requests that ask about the process and the server, or set an option.

use std::fs;

use coreglass_control::{Event, HaltCause};
use coreglass_linux::procfs::{Mapping, parse_maps};
use coreglass_model::bytes::hex;

use super::{Failure, Reply, Server, needed, registers};
use crate::Subject;
use crate::wire::{MAX_PACKET, numbers, xml};

const FEATURES: &str = "QStartNoAckMode+;QPassSignals+;multiprocess+;swbreak+;exec-events+;fork-events+;vContSupported+;\
    qXfer:features:read+;qXfer:auxv:read+;qXfer:siginfo:read+;qXfer:threads:read+;qXfer:exec-file:read+;qXfer:btrace:read+;qXfer:btrace-conf:read+;\
    Qbtrace:pt+;Qbtrace:off+;Qbtrace-conf:pt:size+";
const TRIPLE: &[u8] = b"x86_64-unknown-linux-gnu";

impl Server {
    pub(super) fn query(&mut self, text: &str) -> Reply {
        let (name, rest) = text.split_once(':').unwrap_or((text, ""));
        let machine = format!("triple:{};ostype:linux;ptrsize:8;endian:little;", hex(TRIPLE));
        let text = match name {
            "qSupported" => {
                self.client.features = rest.split(';').map(str::to_owned).collect();
                if self.client.has("fork-events") && self.client.has("multiprocess") {
                    self.subject.session().into_iter().for_each(|session| session.follow_forks());
                }
                // A live process has its own list of libraries, which debuggers read from its memory.
                let is_live = matches!(self.subject, Subject::Live(..));
                let libraries = if is_live { "" } else { ";qXfer:libraries-svr4:read+" };
                format!("PacketSize={MAX_PACKET:x};{FEATURES}{libraries}")
            }
            "QStartNoAckMode" | "QEnableErrorStrings" | "QSetDetachOnError" => {
                self.set_option(name, rest);
                "OK".into()
            }
            "QThreadSuffixSupported" => {
                self.client.is_lldb = true;
                "OK".into()
            }
            "qSymbol" => "OK".into(),
            "qWatchpointSupportInfo" => "num:4;".into(),
            "qGetTLSAddr" => return self.thread_local_address(rest),
            _ if text.starts_with("qRcmd,") => return self.monitor(&text["qRcmd,".len()..]),
            "QPassSignals" => {
                let signals =
                    rest.split(';').filter_map(|text| self.client.parse_signal(text)).collect();
                let _ = self.subject.session().map(|session| session.passed_signals = signals);
                "OK".into()
            }
            "qHostInfo" => machine,
            "qProcessInfo" => format!("pid:{:x};{machine}", self.subject.pid()),
            "qAttached" => u8::from(!matches!(self.subject, Subject::Live(_, true))).to_string(),
            "qC" => format!("QC{}", self.thread_name(self.selected.0)),
            "qfThreadInfo" => {
                let names = Vec::from_iter(
                    self.subject.threads().into_iter().map(|tid| self.thread_name(tid)),
                );
                if names.is_empty() { "l".into() } else { format!("m{}", names.join(",")) }
            }
            "qsThreadInfo" => "l".into(),
            "qMemoryRegionInfo" if !rest.is_empty() => {
                self.region_at(needed(numbers::<1>(rest))?[0]).unwrap_or_default()
            }
            "qXfer" => return self.transfer(rest),
            "Qbtrace" | "Qbtrace-conf" => return Ok(self.btrace_request(rest)),
            _ => {
                return text
                    .strip_prefix("qThreadStopInfo")
                    .map_or(Ok(Vec::new()), |event| self.why_stopped(event));
            }
        };
        Ok(text.into())
    }

    fn set_option(&mut self, name: &str, value: &str) {
        match name {
            "QStartNoAckMode" => self.client.skips_acknowledgements = true,
            "QEnableErrorStrings" => self.client.wants_error_texts = true,
            _ => self.client.detaches_on_error = Some(value != "0"),
        }
    }

    fn why_stopped(&self, thread: &str) -> Reply {
        let tid = self.existing_thread(thread)?;
        let own = Some(self.last_event.clone())
            .filter(|event| matches!(event, Event::Halted(other, _) if *other == tid));
        Ok(self.stop_reply(&own.unwrap_or(Event::Halted(tid, HaltCause::Asked))))
    }

    /// The selected thread's `siginfo_t`. Translated code halts with no trap, so it gets the one that it would have had.
    fn signal_details(&mut self) -> Reply {
        const TRAP_TRACE: u64 = 2;
        let (tid, session) = (self.selected.0, self.subject.session()?);
        let (mut words, address) =
            (session.signal_details(tid, None)?.0, session.registers(tid)?.rip());
        match self.last_event {
            Event::Halted(own, cause) if own == tid && words[1] as u32 > libc::SI_KERNEL as u32 => {
                let (code, address) = if cause == HaltCause::Breakpoint {
                    (libc::SI_KERNEL as u64, 0)
                } else {
                    (TRAP_TRACE, address)
                };
                if matches!(cause, HaltCause::Breakpoint | HaltCause::Stepped) {
                    words[..3].copy_from_slice(&[libc::SIGTRAP as u64, code, address]);
                }
            }
            _ => {}
        }
        Ok(words.into_iter().flat_map(u64::to_le_bytes).collect())
    }

    fn region_at(&self, address: u64) -> Option<String> {
        let mappings = parse_maps(&fs::read(self.subject.proc_file("maps")?).ok()?);
        Some(match mappings.iter().find(|mapping| address < mapping.end) {
            Some(Mapping { start, end, readable, changeable, executable, path, .. })
                if *start <= address =>
            {
                let letters = [(readable, 'r'), (changeable, 'w'), (executable, 'x')]
                    .into_iter()
                    .filter(|right| *right.0);
                let name = hex(path.as_os_str().as_encoded_bytes());
                format!(
                    "start:{start:x};size:{:x};permissions:{};name:{name};",
                    end - start,
                    String::from_iter(letters.map(|letter| letter.1))
                )
            }
            next => format!(
                "start:{address:x};size:{:x};",
                next.map_or(u64::MAX, |mapping| mapping.start) - address
            ),
        })
    }

    /// `OBJECT:read:ANNEX:OFFSET,LENGTH`.
    fn transfer(&mut self, text: &str) -> Reply {
        let (name, place) = needed(text.rsplit_once(':'))?;
        let Some((object, annex)) = name.split_once(":read:") else { return Ok(Vec::new()) };
        let [offset, length] = needed(numbers(place))?.map(|number| number as usize);
        if offset == 0 || self.object.0 != name {
            match self.make_object(object, annex)? {
                Ok(bytes) => self.object = (name.into(), bytes),
                Err(reply) => return Ok(reply),
            }
        }
        let part = coreglass_control::part_at(&self.object.1, offset, length.min(MAX_PACKET))?;
        Ok([if offset + part.len() < self.object.1.len() { b"m" } else { b"l" }, part].concat())
    }

    /// The object, or else the whole reply.
    fn make_object(
        &mut self,
        object: &str,
        annex: &str,
    ) -> Result<Result<Vec<u8>, Vec<u8>>, Failure> {
        Ok(Ok(match (object, &self.subject) {
            ("features", _) if annex == "target.xml" => {
                registers::description(self.client.has("memory-tagging")).into()
            }
            ("auxv", Subject::Live(..)) => fs::read(needed(self.subject.proc_file("auxv"))?)?,
            // The entry point tells a debugger where the program was loaded.
            ("auxv", Subject::Recorded(replay, _)) => {
                let entry =
                    replay.files().first().map(|file| file.binary.entry().wrapping_add(file.bias));
                let pairs =
                    entry.into_iter().flat_map(|entry| [libc::AT_ENTRY, entry]).chain([0, 0]);
                pairs.flat_map(u64::to_le_bytes).collect()
            }
            ("siginfo", Subject::Live(..)) => self.signal_details()?,
            ("exec-file", _) => {
                needed(self.subject.program())?.into_os_string().into_encoded_bytes()
            }
            ("threads", subject) => {
                let thread = |tid| {
                    format!(
                        r#"<thread id="{}" name="{}"/>"#,
                        self.thread_name(tid),
                        xml(&subject.name_of(tid))
                    )
                };
                format!(
                    "<threads>{}</threads>",
                    String::from_iter(subject.threads().into_iter().map(thread))
                )
                .into()
            }
            ("libraries-svr4", Subject::Recorded(replay, _)) => {
                let mut text = String::from(r#"<library-list-svr4 version="1.0">"#);
                for library in replay.files().into_iter().skip(1) {
                    let dynamic = library
                        .binary
                        .section_address(".dynamic")
                        .unwrap_or(0)
                        .wrapping_add(library.bias);
                    text += &format!(
                        r#"<library name="{}" lm="{dynamic:#x}" lmid="0x0" l_addr="{:#x}" l_ld="{dynamic:#x}"/>"#,
                        xml(&library.path),
                        library.bias
                    );
                }
                (text + "</library-list-svr4>").into()
            }
            ("btrace", _) => return Ok(self.btrace_data(annex)),
            ("btrace-conf", _) => self.btrace_configuration().into(),
            _ => return Ok(Err(Vec::new())),
        }))
    }
}
