//! Requests that run, halt and change the process, and the reports of why it has stopped.

use std::collections::BTreeMap;

use coreglass_control::{End, Error, Event, HaltCause, Motion, Watch};
use coreglass_model::bytes::hex;

use super::{Failure, Reply, Server, needed, ok};
use crate::wire::{MAX_PACKET, from_hex, numbers};

impl Server {
    pub(super) fn control_request(&mut self, text: &str) -> Reply {
        let Some((kind, rest)) = text.split_at_checked(1) else { return Ok(Vec::new()) };
        match kind {
            "?" => Ok(self.stop_reply(&self.last_event)),
            "T" => self.existing_thread(rest).map(ok),
            "H" => match needed(rest.split_at_checked(1))? {
                ("g", thread) => self.existing_thread(thread).map(|tid| self.select(tid)).map(ok),
                (_, thread) => {
                    Self::parse_ids(thread).map(|[_, tid]| self.selected.1 = tid).map(ok)
                }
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
            // x86 cannot watch reads alone. GDB then asks for any access, and LLDB does not.
            "Z" | "z"
                if rest.starts_with(['2', '4']) || rest.starts_with('3') && self.client.is_lldb =>
            {
                let [sort, address, length] = needed(rest.split(';').next().and_then(numbers))?;
                let watch = (sort as u8, Watch { address, length, includes_reads: sort != 2 });
                self.subject.session()?.set_watchpoint(watch.1, kind == "Z")?;
                match self.watches.iter().position(|&known| known == watch) {
                    _ if kind == "Z" => self.watches.push(watch),
                    known => _ = known.map(|index| self.watches.remove(index)),
                }
                Ok(ok(()))
            }
            "c" | "s" | "C" | "S" => {
                let only =
                    self.selected.1.or(kind.eq_ignore_ascii_case("s").then_some(self.selected.0));
                let own = format!("{text}:{:x}", only.unwrap_or(self.selected.0));
                self.resume(&if only.is_some() { own } else { own + ";c" })
            }
            "D" => {
                match self.one_of_several(rest) {
                    Some(pid) => self.subject.session()?.detach(pid),
                    None => self.is_over = true,
                }
                Ok(self.select_any(ok(())))
            }
            "k" => Ok(self.kill(None, format!("X{:02x}", libc::SIGKILL).into())),
            _ if text.starts_with("vKill") => Ok(self.kill(self.one_of_several(text), ok(()))),
            _ if text == "vCont?" => Ok(b"vCont;c;C;s;S".into()),
            _ => text.strip_prefix("vCont;").map_or(Ok(Vec::new()), |actions| self.resume(actions)),
        }
    }

    /// The process whose id ends a request, if there are others.
    fn one_of_several(&self, text: &str) -> Option<u32> {
        let pid = u32::from_str_radix(text.rsplit_once(';')?.1, 16).ok()?;
        self.subject
            .threads()
            .into_iter()
            .any(|tid| self.subject.process_of(tid) != pid)
            .then_some(pid)
    }

    /// After a process has gone, in case the selected thread was of that.
    fn select_any(&mut self, reply: Vec<u8>) -> Vec<u8> {
        let threads = self.subject.threads();
        threads
            .first()
            .filter(|_| !threads.contains(&self.selected.0))
            .into_iter()
            .for_each(|&tid| self.select(tid));
        self.selected.1.take_if(|tid| !threads.contains(tid));
        reply
    }

    fn kill(&mut self, only: Option<u32>, reply: Vec<u8>) -> Vec<u8> {
        self.subject.session().into_iter().for_each(|session| session.kill(only));
        self.is_over = only.is_none();
        self.select_any(reply)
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
            let signal =
                if "CS".contains(kind) { needed(self.client.parse_signal(signal))? } else { 0 };
            let motion = if "sS".contains(kind) { Motion::Step } else { Motion::Run };
            Ok::<_, Failure>((Self::parse_ids(thread)?, (motion, signal)))
        };
        let actions = actions.split(';').map(parse).collect::<Result<Vec<_>, _>>()?;
        let order =
            |tid| Some((tid, actions.iter().find(|action| self.is_among(tid, action.0))?.1));
        let orders = BTreeMap::from_iter(self.subject.threads().into_iter().filter_map(order));
        if orders.is_empty() {
            return Err(Error::NoSuchThread(actions[0].0[1].unwrap_or(0)).into());
        }
        self.subject.session()?.resume(
            |tid| orders.get(&tid).copied(),
            actions.iter().any(|action| action.0[1].is_none()),
        );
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
            self.select(tid);
        }
        (self.is_running, self.last_event) = (false, event);
        self.select_any(self.stop_reply(&self.last_event))
    }

    pub(super) fn stop_reply(&self, event: &Event) -> Vec<u8> {
        let ended = |pid: u32, end: &End| {
            let process = if self.client.has("multiprocess") {
                format!(";process:{pid:x}")
            } else {
                String::new()
            };
            match *end {
                End::Exited(code) => format!("W{code:02x}{process}"),
                End::Killed(signal) => {
                    format!("X{:02x}{process}", self.client.signal_number(signal))
                }
                // The protocol has no word for it.
                End::LetGo(_) => {
                    format!("X{:02x}{process}", self.client.signal_number(libc::SIGHUP))
                }
            }
        };
        let (tid, cause) = match event {
            Event::Halted(tid, cause) => (*tid, *cause),
            Event::Ended(end) => return ended(self.subject.pid(), end).into(),
            Event::ProcessEnded(pid, end) => return ended(*pid, end).into(),
        };
        let (signal, reason) = match cause {
            HaltCause::Asked => (0, String::new()),
            HaltCause::Signal(signal) => (signal, "reason:signal;".into()),
            HaltCause::Stepped => (libc::SIGTRAP, "reason:trace;".into()),
            HaltCause::Breakpoint if self.client.has("swbreak") => {
                (libc::SIGTRAP, "swbreak:;reason:breakpoint;".into())
            }
            HaltCause::Breakpoint => (libc::SIGTRAP, "reason:breakpoint;".into()),
            HaltCause::Fork(child) => {
                (libc::SIGTRAP, format!("fork:p{child:x}.{child:x};reason:fork;"))
            }
            HaltCause::Watchpoint(address) => {
                let covers =
                    |(_, watch): &&(u8, Watch)| address.wrapping_sub(watch.address) < watch.length;
                let name = match self.watches.iter().find(covers) {
                    Some((3, _)) => "rwatch",
                    Some((4, _)) => "awatch",
                    _ => "watch",
                };
                (libc::SIGTRAP, format!("{name}:{address:x};"))
            }
            HaltCause::Exec if self.client.has("exec-events") => {
                let path = self.subject.program().unwrap_or_default();
                (libc::SIGTRAP, format!("exec:{};", hex(path.as_os_str().as_encoded_bytes())))
            }
            HaltCause::Exec => (libc::SIGTRAP, "reason:exec;".into()),
        };
        let name = hex(coreglass_model::text::printable(&self.subject.name_of(tid)).as_bytes());
        format!(
            "T{:02x}thread:{};hexname:{name};{reason}",
            self.client.signal_number(signal),
            self.thread_name(tid)
        )
        .into()
    }
}
