//! GDB's packets for branch tracing. Each is about the selected thread.

use std::collections::BTreeMap;

use coreglass_control::{Config, Error, Owner, Part};
use coreglass_model::bytes::hex;

use super::{Server, ok};

const USUAL_SIZE: usize = 16 << 10;
/// What `unlimited` comes to.
const LARGEST_SIZE: usize = 256 << 20;

#[derive(Default)]
pub struct State {
    size: Option<usize>,
    /// What each thread's trace was when it was last read.
    read: BTreeMap<u32, Vec<u8>>,
}

/// GDB shows the text of an error in this form.
fn complain(cause: impl std::fmt::Display) -> Vec<u8> {
    format!("E.{cause}").into()
}

impl Server {
    pub(super) fn btrace_request(&mut self, text: &str) -> Vec<u8> {
        let tid = self.selected.0;
        let (traces, recorder) = self.subject.tracing();
        let config = Config::of_size(self.btrace.size.unwrap_or(USUAL_SIZE));
        let outcome = match text {
            "pt" => traces.start(recorder, Some(tid), config).map(drop),
            "off" => traces
                .id_of(Owner::Thread(tid))
                .ok_or(Error::NotTraced(tid))
                .and_then(|id| traces.stop(recorder, id, Some(tid))),
            _ => match text
                .strip_prefix("pt:size=0x")
                .and_then(|digits| usize::from_str_radix(digits, 16).ok())
            {
                Some(size) => return ok(self.btrace.size.replace(size.min(LARGEST_SIZE))),
                None => return complain("only Intel PT's format can be had"),
            },
        };
        // GDB asks for a new thread's trace only at the next stop, which may be its crash.
        if outcome.is_ok() {
            traces.anticipate(recorder, (text == "pt").then_some(config));
        }
        self.btrace.read.remove(&tid);
        outcome.map_or_else(complain, ok)
    }

    pub(super) fn btrace_configuration(&mut self) -> String {
        let (tid, (traces, _)) = (self.selected.0, self.subject.tracing());
        let size = traces.id_of(Owner::Thread(tid)).map(|id| traces.all[&id].config.buffer_size);
        let format = size.map(|size| format!(r#"<pt size="{size:#x}"/>"#)).unwrap_or_default();
        format!(r#"<btrace-conf version="1.0">{format}</btrace-conf>"#)
    }

    /// The document, or else the whole reply.
    pub(super) fn btrace_data(&mut self, annex: &str) -> Result<Vec<u8>, Vec<u8>> {
        let (tid, (traces, recorder)) = (self.selected.0, self.subject.tracing());
        // GDB cannot join packets, and asks for all of them when this fails.
        if annex == "delta" {
            return Err(complain("only a whole trace can be read"));
        }
        let id = traces.id_of(Owner::Thread(tid)).ok_or(Error::NotTraced(tid));
        let packets = id
            .and_then(|id| traces.read(recorder, id, Some(Owner::Thread(tid)), Part::Packets))
            .map_err(complain)?;
        let cpu = match recorder.processor() {
            it if it.family == 0 => String::new(),
            it => format!(
                r#"<pt-config><cpu vendor="GenuineIntel" family="{}" model="{}" stepping="{}"/></pt-config>"#,
                it.family, it.model, it.stepping
            ),
        };
        let body = format!("<pt>{cpu}<raw>{}</raw></pt>", hex(&packets));
        let is_old = self
            .btrace
            .read
            .insert(tid, packets.clone())
            .is_some_and(|last| last == packets && annex == "new");
        Ok(format!(
            r#"<btrace version="1.0">{}</btrace>"#,
            if is_old || packets.is_empty() { "" } else { &body }
        )
        .into())
    }
}
