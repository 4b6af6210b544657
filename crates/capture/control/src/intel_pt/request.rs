//! What `trace` asks of Intel PT beyond what it asks of either engine.

use std::path::{Path, PathBuf};

use coreglass_perf::convert::Filter;
use coreglass_symbols::elf::Binary;

/// The options that only Intel PT has.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// A buffer for each thread, rather than for each CPU.
    pub per_thread: bool,
    /// The size of each, if packets are streamed.
    pub buffer_size: Option<u64>,
    /// The only code to trace: `FUNCTION`, `FUNCTION@FILE` or `@FILE`.
    pub only: Vec<String>,
}

impl Request {
    /// `program` is the file of a function that names none.
    pub fn filters(&self, program: Option<&Path>) -> Result<Vec<Filter>, String> {
        let mut filters = Vec::new();
        for text in &self.only {
            let (function, path) = text
                .trim()
                .split_once('@')
                .map_or((text.trim(), program), |halves| (halves.0, Some(Path::new(halves.1))));
            let path =
                path.ok_or_else(|| format!("the file of {text} is unknown; write FUNCTION@FILE"))?;
            let unreadable = |error| {
                format!(
                    "{} cannot be read ({})",
                    path.display(),
                    coreglass_linux::error_text(&error)
                )
            };
            let (path, binary): (PathBuf, _) =
                (path.canonicalize().map_err(unreadable)?, Binary::open(path).map_err(unreadable)?);
            if path.to_string_lossy().contains([' ', ',', '\n']) {
                return Err(format!(
                    "the kernel takes no space or comma in a filter's path, such as {}",
                    path.display()
                ));
            }
            let bounds = |start| {
                binary.symbol(start).map(|symbol| symbol.start..symbol.start + symbol.size.max(1))
            };
            let ranges: Vec<_> = match function {
                "" => binary.code_segments().map(|segment| segment.0).collect(),
                _ => binary.functions_named(function).into_iter().filter_map(bounds).collect(),
            };
            if ranges.is_empty() {
                return Err(format!("{} has no function named {function}", path.display()));
            }
            for range in ranges {
                let holder =
                    binary.code_segments().find(|segment| segment.0.contains(&range.start));
                let start = holder
                    .map_or(range.start, |(segment, offset)| range.start - segment.start + offset);
                filters.push(Filter {
                    path: path.clone(),
                    range: start..start + (range.end - range.start),
                });
            }
        }
        Ok(filters)
    }
}
