//! Keeps what the debug files of system libraries have answered, in the user's cache.
//!
//! Those files are compressed, and to open the C library's takes longer than many a whole run. Every run
//! asks much the same of them, so the next one need not open them at all.

use std::sync::OnceLock;

use coreglass_linux::files::CacheFile;
use coreglass_model::bytes::hex;
use coreglass_model::event::{Function, SourceMap, Text};
use foldhash::HashMap;
use prost::Message;

use crate::elf::Binary;

/// A file that is this large takes no more answers.
const LARGEST: usize = 16 << 20;

/// The lines of a range, or what is declared of a function. Its texts have ids of their own.
#[derive(Clone, PartialEq, Message)]
pub struct Answer {
    #[prost(message, repeated, tag = 1)]
    pub texts: Vec<Text>,
    #[prost(message, repeated, tag = 2)]
    pub maps: Vec<SourceMap>,
    #[prost(message, optional, tag = 3)]
    pub function: Option<Function>,
}

#[derive(Clone, PartialEq, Message)]
struct Entry {
    #[prost(uint64, tag = 1)]
    start: u64,
    #[prost(uint64, tag = 2)]
    end: u64,
    #[prost(bytes, tag = 3)]
    answer: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct Contents {
    /// Tells the coreglass that wrote it and the debug file that it read.
    #[prost(string, tag = 1)]
    origin: String,
    #[prost(message, repeated, tag = 2)]
    entries: Vec<Entry>,
}

/// The answers of one debug file, by the range that was asked about. A declaration's is empty.
pub struct Stored {
    file: CacheFile,
    origin: String,
    answers: HashMap<(u64, u64), Vec<u8>>,
    size: usize,
    has_news: bool,
}

impl Stored {
    pub fn open(binary: &Binary) -> Option<Self> {
        static OWN_BUILD: OnceLock<Option<String>> = OnceLock::new();
        let (size, file) = (binary.debug_file_size()?, binary.cache_file("lines")?);
        let own_build = OWN_BUILD.get_or_init(|| {
            Some(hex(Binary::open("/proc/self/exe".as_ref()).ok()?.build_id()))
                .filter(|id| !id.is_empty())
        });
        let origin = format!("{} {size}", own_build.as_ref()?);
        let contents = file.load().and_then(|bytes| Contents::decode(&bytes[..]).ok());
        let entries =
            contents.filter(|contents| contents.origin == origin).unwrap_or_default().entries;
        let size = entries.iter().map(|entry| entry.answer.len()).sum();
        let answers = entries
            .into_iter()
            .map(|Entry { start, end, answer }| ((start, end), answer))
            .collect();
        Some(Self { file, origin, answers, size, has_news: false })
    }

    pub fn get(&self, range: (u64, u64)) -> Option<Answer> {
        Answer::decode(&self.answers.get(&range)?[..]).ok()
    }

    pub fn add(&mut self, range: (u64, u64), answer: &Answer) {
        if self.size < LARGEST {
            (self.size, self.has_news) = (self.size + answer.encoded_len(), true);
            self.answers.insert(range, answer.encode_to_vec());
        }
    }

    fn save(&mut self) {
        let entries =
            self.answers.drain().map(|((start, end), answer)| Entry { start, end, answer });
        self.file.save(
            &Contents { origin: self.origin.clone(), entries: entries.collect() }.encode_to_vec(),
        );
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.has_news.then(|| self.save());
    }
}
