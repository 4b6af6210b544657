//! Valgrind's command line, as far as Callgrind and Cachegrind go by it.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use coreglass_tracer::{Collection, Geometry};

use crate::commands::trace::Cpu;

/// These say how Valgrind does what is no concern of ours, or ask for what is always done.
const HARMLESS: [&str; 22] = [
    "--fair-sched",
    "--error-exitcode",
    "--vgdb",
    "--smc-check",
    "--read-inline-info",
    "--read-var-info",
    "--compress-strings",
    "--compress-pos",
    "--compress-mangled",
    "--max-threads",
    "--max-stackframe",
    "--valgrind-stacksize",
    "--run-libc-freeres",
    "--run-cxx-freeres",
    "--sim-hints",
    "--child-silent-after-fork",
    "--num-callers",
    "--time-stamp",
    "--skip-plt",
    "--separate-recs",
    "--command-line-only",
    "--enable-debuginfod",
];
/// These are known, but only with this value.
const FIXED: [(&str, &str); 10] = [
    ("--collect-jumps", "no"),
    ("--collect-systime", "no"),
    ("--collect-bus", "no"),
    ("--simulate-wb", "no"),
    ("--simulate-hwpref", "no"),
    ("--cacheuse", "no"),
    ("--separate-callers", "0"),
    ("--dump-every-bb", "0"),
    ("--demangle", "yes"),
    ("--xml", "no"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tool {
    Callgrind,
    Cachegrind,
}

impl Tool {
    pub fn name(self) -> &'static str {
        if self == Self::Callgrind { "callgrind" } else { "cachegrind" }
    }
}

pub struct Options {
    pub tool: Tool,
    pub command: Vec<OsString>,
    /// Patterns of file names.
    pub out_file: String,
    pub log_file: Option<String>,
    pub is_quiet: bool,
    pub simulates_caches: bool,
    pub simulates_branches: bool,
    /// I1, D1 and LL: each one's size, ways and line.
    caches: [[u64; 3]; 3],
    pub collection: Collection,
    pub cpu: Option<Cpu>,
    calls: Option<bool>,
    pub traces_children: bool,
    pub skipped_children: Vec<String>,
    pub separates_threads: bool,
    pub combines_dumps: bool,
    pub dumps_lines: bool,
    pub dumps_addresses: bool,
}

impl Options {
    /// `None` if it has printed what `--help` or `--version` asks for.
    pub fn parse(words: Vec<OsString>) -> Result<Option<Self>> {
        let count = words
            .iter()
            .take_while(|word| word.as_encoded_bytes().starts_with(b"-") && *word != "--")
            .count();
        let inherited = std::env::var("VALGRIND_OPTS").unwrap_or_default();
        let own = words[..count].iter().map(|word| word.to_string_lossy().into_owned());
        let flags = Vec::from_iter(inherited.split_whitespace().map(String::from).chain(own));
        if flags.iter().any(|flag| flag == "--version") {
            println!("valgrind-3.22.0-coreglass-{}", env!("CARGO_PKG_VERSION"));
            return Ok(None);
        } else if flags.iter().any(|flag| flag == "--help" || flag == "-h") {
            print!("{}", include_str!("help.txt"));
            return Ok(None);
        }
        let tool = match flags
            .iter()
            .rev()
            .find_map(|flag| flag.strip_prefix("--tool="))
            .unwrap_or("memcheck")
        {
            "callgrind" => Tool::Callgrind,
            "cachegrind" => Tool::Cachegrind,
            other => bail!(
                "this is coreglass, which stands in for --tool=callgrind and --tool=cachegrind, but not for {other}"
            ),
        };
        let mut options = Self {
            tool,
            command: words
                [count + usize::from(words.get(count).is_some_and(|word| word == "--"))..]
                .into(),
            out_file: format!("{}.out.%p", tool.name()),
            log_file: None,
            is_quiet: false,
            simulates_caches: false,
            simulates_branches: false,
            caches: [[32 << 10, 8, 64], [32 << 10, 8, 64], [8 << 20, 16, 64]],
            collection: Collection { is_valgrind: true, ..Collection::default() },
            cpu: None,
            calls: None,
            traces_children: false,
            skipped_children: Vec::new(),
            separates_threads: false,
            combines_dumps: false,
            dumps_lines: true,
            dumps_addresses: false,
        };
        for flag in &flags {
            options.take(flag).with_context(|| format!("bad option {flag}"))?;
        }
        ensure!(!options.command.is_empty(), "no program is named");
        Ok(Some(options))
    }

    fn take(&mut self, flag: &str) -> Result<()> {
        // A flag of the form `--TOOL:NAME` is for that tool alone.
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        let name = match name.trim_start_matches('-').split_once(':') {
            Some((tool, _)) if tool != self.tool.name() => return Ok(()),
            Some((_, name)) => &format!("--{name}"),
            None => name,
        };
        let yes = || match value {
            "yes" | "no" => Ok(value == "yes"),
            _ => bail!("write yes or no"),
        };
        let text =
            || Some(value.to_owned()).filter(|text| !text.is_empty()).context("it needs a value");
        let is_callgrind = self.tool == Tool::Callgrind;
        match name {
            "--tool" | "-v" | "--verbose" => {}
            "-q" | "--quiet" => self.is_quiet = true,
            "--log-file" => self.log_file = Some(text()?),
            "--log-fd" if value == "2" => self.log_file = None,
            "--trace-children" => self.traces_children = yes()?,
            "--trace-children-skip" => {
                self.skipped_children = text()?.split(',').map(String::from).collect()
            }
            "--cache-sim" | "--simulate-cache" => self.simulates_caches = yes()?,
            "--branch-sim" => self.simulates_branches = yes()?,
            "--I1" | "--D1" | "--LL" | "--L2" => {
                let numbers: Option<Vec<u64>> =
                    value.split(',').map(|number| number.parse().ok()).collect();
                let index = ["--I1", "--D1"].iter().position(|first| *first == name).unwrap_or(2);
                self.caches[index] = numbers
                    .and_then(|numbers| numbers.try_into().ok())
                    .context("write SIZE,WAYS,LINE")?;
            }
            "--cpu" => {
                self.cpu = Some(
                    Cpu::from_str(value, false)
                        .ok()
                        .context("write x86-64-v2, x86-64-v3, x86-64-v4 or host")?,
                )
            }
            "--cachegrind-out-file" if !is_callgrind => self.out_file = text()?,
            "--instr-at-start" if !is_callgrind => self.collection.starts_uninstrumented = !yes()?,
            "--callgrind-out-file" if is_callgrind => self.out_file = text()?,
            "--instr-atstart" if is_callgrind => self.collection.starts_uninstrumented = !yes()?,
            "--collect-atstart" if is_callgrind => self.collection.starts_off = !yes()?,
            "--toggle-collect" if is_callgrind => {
                self.collection.functions.push(text()?);
                self.collection.starts_off = true;
            }
            "--calls" if is_callgrind => self.calls = Some(yes()?),
            "--separate-threads" if is_callgrind => self.separates_threads = yes()?,
            "--combine-dumps" if is_callgrind => self.combines_dumps = yes()?,
            "--dump-line" if is_callgrind => self.dumps_lines = yes()?,
            "--dump-instr" if is_callgrind => self.dumps_addresses = yes()?,
            _ if HARMLESS.contains(&name) || FIXED.contains(&(name, value)) => {}
            _ => bail!(
                "this is coreglass, which stands in for {} and does not have that; --help lists what it has",
                self.tool.name()
            ),
        }
        Ok(())
    }

    pub fn simulates(&self) -> bool {
        self.simulates_caches || self.simulates_branches
    }

    /// Without a simulation calls take a replay, which is most of the time. Gungraun reads only totals, unless it
    /// draws flame graphs.
    pub fn wants_calls(&self) -> bool {
        let is_gungraun = |pattern: &String| {
            ["__gungraun_", "__iai_callgrind_"].iter().any(|name| pattern.contains(name))
        };
        self.tool == Tool::Callgrind
            && self
                .calls
                .unwrap_or(self.simulates() || !self.collection.functions.iter().any(is_gungraun))
    }

    pub fn geometry(&self) -> Result<Geometry> {
        let [[i1, i1_ways, i1_line], [d1, d1_ways, line], [last, last_ways, last_line]] =
            self.caches;
        ensure!(
            [i1_line, last_line] == [line; 2],
            "--I1, --D1 and --LL must have lines of one size"
        );
        let text = format!("{d1}:{d1_ways},{last}:{last_ways},i1={i1}:{i1_ways},line={line}");
        text.parse().map_err(anyhow::Error::msg).context("those caches cannot be simulated")
    }
}

/// A pattern with `%p`, `%q{VARIABLE}` and `%%` filled in.
pub fn file_name(mut pattern: &str, pid: u32) -> Result<String> {
    let mut name = String::new();
    while let Some((before, rest)) = pattern.split_once('%') {
        let (part, rest) = match (
            rest.split_at_checked(1),
            rest.strip_prefix("q{").and_then(|rest| rest.split_once('}')),
        ) {
            (Some(("p", rest)), _) => (pid.to_string(), rest),
            (Some(("%", rest)), _) => ("%".into(), rest),
            (_, Some((variable, rest))) => {
                (std::env::var(variable).with_context(|| format!("{variable} is not set"))?, rest)
            }
            _ => bail!("in a file's name, % must be followed by p, % or q{{VARIABLE}}"),
        };
        (name, pattern) = (name + before + &part, rest);
    }
    Ok(name + pattern)
}
