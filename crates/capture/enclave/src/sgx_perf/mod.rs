//! The SQLite databases of sgx-perf, in both directions.

mod read;
mod read_steps;
mod write;

pub use read::import;
pub use write::Exporter;

/// The first bytes of any SQLite file.
pub const MAGIC: &[u8] = b"SQLite f";
/// The recorder of an imported database.
pub const RECORDER: &str = "sgx-perf";

/// Why a database cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)] // The messages say what each is.
pub enum Error {
    #[error("it is an SQLite database, but not sgx-perf's: it has no table named {0}")]
    NoTable(&'static str),
    #[error("it is version {0} of sgx-perf's format, and only version 1 is known")]
    Version(i64),
    #[error("SQLite says: {0}")]
    Sqlite(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(match error {
            // Without the statement, which would fill the screen.
            rusqlite::Error::SqlInputError { msg, .. } => msg,
            other => other.to_string(),
        })
    }
}

type Result<T> = std::result::Result<T, Error>;

/// The types of the rows of `events`.
mod kind {
    pub const SIGNAL: i64 = 1;
    pub const THREAD_CREATION: i64 = 3;
    pub const THREAD_CREATOR: i64 = 4;
    pub const THREAD_DESTRUCTION: i64 = 5;
    pub const THREAD_NAME: i64 = 6;
    pub const ENCLAVE_CREATION: i64 = 8;
    pub const ENCLAVE_DESTRUCTION: i64 = 9;
    pub const PAGE_OUT: i64 = 11;
    pub const PAGE_IN: i64 = 12;
    pub const ECALL: i64 = 14;
    pub const ECALL_RETURN: i64 = 15;
    pub const OCALL: i64 = 16;
    pub const OCALL_RETURN: i64 = 17;
    pub const WAIT: i64 = 18;
    pub const WAKE: i64 = 19;
    pub const EXIT: i64 = 20;
}
