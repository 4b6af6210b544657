//! Requests that run, halt and change the process, and the reports of why it has stopped.

use coreglass_control::{End, Error, Event, HaltCause, Motion};
use coreglass_model::bytes::hex;

use super::signals::{from_protocol, to_protocol};
use super::{Failure, Reply, Server, needed, ok};
use crate::wire::{MAX_PACKET, from_hex, numbers};

impl Server {
    pub(super) fn control_request(&mut self, text: &str) -> Reply {
        let Some((kind, rest)) = text.split_at_checked(1) else { return Ok(Vec::new()) };
        match kind {
            "?" => Ok(self.stop_reply(&self.last_event)),
            "T" => self.existing_thread(rest).map(ok),
            "H" => match needed(rest.split_at_checked(1))? {
                ("g", thread) => {
                    self.existing_thread(thread).map(|tid| self.selected.0 = tid).map(ok)
                }
                (_, thread) => self.parse_thread(thread).map(|tid| self.selected.1 = tid).map(ok),
            },
            "m" => {
                let [address, length] = needed(numbers(rest))?;
                match self.subject.read_memory(address, length.min(MAX_PACKET as u64) as usize) {
                    bytes if bytes.is_empty() => {
                        Err(std::io::Error::from_raw_os_error(libc::EFAULT).into())
                    }
                    bytes => Ok(hex(&bytes).into()),
                }
            }
            "M" => {
                let (place, digits) = needed(rest.split_once(':'))?;
                self.write_memory(place, &needed(from_hex(digits))?)
            }
            "Z" | "z" if rest.starts_with(['0', '1']) => {
                let [_, address, _] = needed(rest.split(';').next().and_then(numbers))?;
                // GDB sets them before going back through a recording too, where it finds them itself.
                let session = self.subject.session().ok();
                Ok(session
                    .map_or(Ok(()), |session| session.set_breakpoint(address, kind == "Z"))
                    .map(ok)?)
            }
            "c" | "s" | "C" | "S" => {
                let only =
                    self.selected.1.or(kind.eq_ignore_ascii_case("s").then_some(self.selected.0));
                let own = format!("{text}:{:x}", only.unwrap_or(self.selected.0));
                self.resume(&if only.is_some() { own } else { own + ";c" })
            }
            "D" => {
                self.is_over = true;
                Ok(ok(()))
            }
            "k" => Ok(self.kill(format!("X{:02x}", libc::SIGKILL).into())),
            _ if text.starts_with("vKill") => Ok(self.kill(ok(()))),
            _ if text == "vCont?" => Ok(b"vCont;c;C;s;S".into()),
            _ => text.strip_prefix("vCont;").map_or(Ok(Vec::new()), |actions| self.resume(actions)),
        }
    }

    fn kill(&mut self, reply: Vec<u8>) -> Vec<u8> {
        self.subject.session().into_iter().for_each(|session| session.kill());
        self.is_over = true;
        reply
    }

    pub(super) fn write_memory(&mut self, place: &str, bytes: &[u8]) -> Reply {
        let [address, _] = needed(numbers(place).filter(|span| span[1] == bytes.len() as u64))?;
        Ok(self.subject.session()?.write_memory(address, bytes).map(ok)?)
    }

    /// Each thread does the first of the actions that is for it.
    fn resume(&mut self, actions: &str) -> Reply {
        let parse = |text: &str| {
            let (action, thread) = text.split_once(':').unwrap_or((text, "-1"));
            let (kind, signal) =
                needed(action.split_at_checked(1).filter(|halves| "cCsS".contains(halves.0)))?;
            let signal = if "CS".contains(kind) { needed(from_protocol(signal))? } else { 0 };
            let motion = if "sS".contains(kind) { Motion::Step } else { Motion::Run };
            Ok::<_, Failure>((self.parse_thread(thread)?, (motion, signal)))
        };
        let actions = actions.split(';').map(parse).collect::<Result<Vec<_>, _>>()?;
        let order = |tid| {
            actions
                .iter()
                .find(|action| action.0.is_none_or(|own| own == tid))
                .map(|action| action.1)
        };
        if !self.subject.threads().into_iter().any(|tid| order(tid).is_some()) {
            return Err(Error::NoSuchThread(actions[0].0.unwrap_or(0)).into());
        }
        self.subject.session()?.resume(order, actions.iter().any(|action| action.0.is_none()));
        (self.is_running, self.promised) = (true, Default::default());
        Ok(Vec::new())
    }

    pub(super) fn interrupt(&mut self) -> Vec<u8> {
        let event = self.subject.session().ok().and_then(|session| {
            session.halt_all();
            session.attend()
        });
        let first = self.subject.threads().first().copied().unwrap_or(0);
        // LLDB takes any other signal for the program's own.
        let signal = if self.client.wants_error_texts { libc::SIGSTOP } else { libc::SIGINT };
        self.report(event.unwrap_or(Event::Halted(first, HaltCause::Signal(signal))))
    }

    pub(super) fn report(&mut self, event: Event) -> Vec<u8> {
        if let Event::Halted(tid, _) = event {
            self.selected.0 = tid;
        }
        (self.is_running, self.last_event) = (false, event);
        self.stop_reply(&self.last_event)
    }

    pub(super) fn stop_reply(&self, event: &Event) -> Vec<u8> {
        let process = if self.client.has("multiprocess") {
            format!(";process:{:x}", self.subject.pid())
        } else {
            String::new()
        };
        let (tid, cause) = match event {
            Event::Halted(tid, cause) => (*tid, *cause),
            Event::Ended(End::Exited(code)) => return format!("W{code:02x}{process}").into(),
            Event::Ended(End::Killed(signal)) => {
                return format!("X{:02x}{process}", to_protocol(*signal)).into();
            }
            // The protocol has no word for it.
            Event::Ended(End::LetGo(_)) => {
                return format!("X{:02x}{process}", to_protocol(libc::SIGHUP)).into();
            }
        };
        let (signal, reason) = match cause {
            HaltCause::Asked => (0, String::new()),
            HaltCause::Signal(signal) => (signal, "reason:signal;".into()),
            HaltCause::Stepped => (libc::SIGTRAP, "reason:trace;".into()),
            HaltCause::Breakpoint if self.client.has("swbreak") => {
                (libc::SIGTRAP, "swbreak:;reason:breakpoint;".into())
            }
            HaltCause::Breakpoint => (libc::SIGTRAP, "reason:breakpoint;".into()),
            HaltCause::Exec if self.client.has("exec-events") => {
                let path = self.subject.program().unwrap_or_default();
                (libc::SIGTRAP, format!("exec:{};", hex(path.as_os_str().as_encoded_bytes())))
            }
            HaltCause::Exec => (libc::SIGTRAP, "reason:exec;".into()),
        };
        let name = hex(coreglass_model::text::printable(&self.subject.name_of(tid)).as_bytes());
        format!(
            "T{:02x}thread:{};hexname:{name};{reason}",
            to_protocol(signal),
            self.thread_name(tid)
        )
        .into()
    }
}
