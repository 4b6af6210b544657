//! Asks Perfetto's own trace processor about a trace.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message;

use crate::{checker, installed};

const APPEND: u32 = 1;
const FINALIZE: u32 = 2;
const QUERY: u32 = 3;

#[derive(Message)]
struct Stream {
    #[prost(message, repeated, tag = 1)]
    calls: Vec<Call>,
}

#[derive(Message)]
struct Call {
    #[prost(uint64, optional, tag = 1)]
    sequence: Option<u64>,
    #[prost(uint32, tag = 2)]
    method: u32,
    #[prost(bytes, tag = 101)]
    trace: Vec<u8>,
    #[prost(message, optional, tag = 103)]
    query: Option<FirstText>,
    #[prost(message, optional, tag = 201)]
    appended: Option<Answer>,
    #[prost(message, optional, tag = 203)]
    answer: Option<Answer>,
    #[prost(message, optional, tag = 212)]
    finalize_error: Option<FirstText>,
}

#[derive(Message)]
struct FirstText {
    #[prost(string, tag = 1)]
    text: String,
}

#[derive(Message)]
struct Answer {
    #[prost(string, tag = 2)]
    error: String,
    #[prost(message, repeated, tag = 3)]
    batches: Vec<Batch>,
}

#[derive(Message)]
struct Batch {
    /// Each ends in a NUL.
    #[prost(string, tag = 5)]
    texts: String,
}

/// Perfetto's trace processor.
pub struct TraceProcessor {
    node: PathBuf,
    engine: PathBuf,
}

impl TraceProcessor {
    /// Finds it, or says what is missing.
    pub fn find() -> Result<Self, String> {
        Ok(Self { node: installed("node")?, engine: checker("perfetto/engine")? })
    }

    /// Loads the trace, which must raise no error, and runs a query that gives one column of text.
    pub fn query(&self, trace: &Path, sql: &str) -> Vec<String> {
        // It is lenient: some damage shows only in these statistics, even at severity "info".
        const COMPLAINTS: &str = "select 'complaint: ' || name from stats \
            where value > 0 and (severity != 'info' or name like '%error%')";
        let call = |method| Call { method, ..Call::default() };
        let query =
            |text: &str| Call { query: Some(FirstText { text: text.into() }), ..call(QUERY) };
        let append = Call { trace: std::fs::read(trace).unwrap(), ..call(APPEND) };
        let calls = [append, call(FINALIZE), query(COMPLAINTS), query(sql)];
        let calls = (0..).zip(calls).map(|(number, call)| Call { sequence: Some(number), ..call });
        let mut requests = tempfile::tempfile().unwrap();
        requests.write_all(&Stream { calls: calls.collect() }.encode_to_vec()).unwrap();
        requests.rewind().unwrap();

        let bridge = Path::new(env!("CARGO_MANIFEST_DIR")).join("perfetto-bridge.js");
        let output = Command::new(&self.node)
            .arg(bridge)
            .arg(&self.engine)
            .stdin(requests)
            .output()
            .unwrap();
        let replies = Stream::decode(&output.stdout[..]).unwrap().calls;
        assert!(replies.len() >= 4, "{}", String::from_utf8_lossy(&output.stderr));
        let mut rows = Vec::new();
        for reply in replies {
            assert_eq!(reply.finalize_error.unwrap_or_default().text, "");
            let answer = reply.answer.or(reply.appended).unwrap_or_default();
            assert_eq!(answer.error, "");
            rows.extend(
                answer
                    .batches
                    .iter()
                    .flat_map(|batch| batch.texts.split_terminator('\0'))
                    .map(str::to_owned),
            );
        }
        assert!(!rows.iter().any(|row| row.starts_with("complaint: ")), "{rows:?}");
        rows
    }
}
