//! Node, which names its generated code only if it is told to when it starts.
//!
//! It is told on its command line. `NODE_OPTIONS` cannot keep V8 from opening a log in the working
//! directory, and V8 writes that log to standard output if it cannot.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coreglass_linux::launch::find_program;
use coreglass_linux::system::user_id;
use coreglass_symbols::elf::Binary;

/// The script that the options load first.
pub const HOOK: &str = include_str!("hook.cjs");
/// What has it name each function, interpreted ones too. It always keeps frame pointers.
pub const NAMING: [&str; 2] = ["--perf-basic-prof", "--interpreted-frames-native-stack"];
/// With options that start so, the user has other plans, or ours would be refused.
const CLASHING: [&str; 9] = [
    "--perf",
    "--prof",
    "--log",
    "--jitless",
    "--permission",
    "--experimental-permission",
    "--experimental-policy",
    "--build-snapshot",
    "--snapshot",
];
/// These run the command that follows their own options.
const WRAPPERS: [&str; 11] = [
    "env", "nice", "ionice", "chrt", "taskset", "numactl", "timeout", "time", "stdbuf", "nohup",
    "setsid",
];
/// The command and its first children get ids within this many of ours.
const NEAR_IDS: u32 = 10_000;

/// All that is added, if `hook` is where [`HOOK`] is. The log goes to a file with no name.
fn options(hook: &str) -> Vec<&str> {
    [&NAMING[..], &["--no-logfile-per-isolate", "--logfile=+", "--require", hook]].concat()
}

/// Where a process that has our options writes its names.
pub fn map_path(pid: u32) -> PathBuf {
    format!("/tmp/perf-{pid}.map").into()
}

/// The command with our options, if it runs Node and they are safe to add. `hook` is called only then.
pub fn with_options(
    words: &[OsString],
    hook: impl FnOnce() -> Option<String>,
) -> Option<Vec<OsString>> {
    let at = words.iter().position(|word| !precedes_command(word))?;
    let (before, rest) = words.split_at(at);
    // `env` may set a path in which we would not look.
    if clashes(words) || before.iter().any(|word| word.to_string_lossy().starts_with("PATH=")) {
        return None;
    }
    let program = find_program(&rest[0])?;
    let added = || {
        let is_plain = |path: &String| {
            path.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter))
        };
        let hook = can_write_map().then(hook)?.filter(is_plain)?;
        Some(Vec::from_iter(options(&hook).into_iter().map(OsString::from)))
    };
    if is_node(&program) {
        return Some([before, &rest[..1], &added()?, &rest[1..]].concat());
    }
    if let [_, flag, line, ..] = rest
        && flag == "-c"
        && is_named(&rest[0], &["sh", "bash", "dash"])
    {
        let (first, arguments) = line.to_str()?.split_once(' ')?;
        find_program(first.as_ref()).filter(|program| is_node(program))?;
        let line = [first.into(), added()?.join(" ".as_ref()), arguments.into()].join(" ".as_ref());
        return Some([before, &rest[..2], &[line], &rest[3..]].concat());
    }
    let interpreter = script_interpreter(&program)?;
    find_program(interpreter.last()?).filter(|program| is_node(program))?;
    Some([before, &interpreter, &added()?, &[program.into()], &rest[1..]].concat())
}

fn is_named(path: &OsStr, names: &[&str]) -> bool {
    Path::new(path).file_name().is_some_and(|name| names.iter().any(|&wanted| name == wanted))
}

fn precedes_command(word: &OsString) -> bool {
    let text = word.to_string_lossy();
    is_named(word, &WRAPPERS)
        || text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        || text.contains('=')
}

fn clashes(words: &[OsString]) -> bool {
    let all = [words, std::env::var_os("NODE_OPTIONS").as_slice()].concat().join(" ".as_ref());
    all.to_string_lossy()
        .split([' ', '='])
        .any(|word| CLASHING.iter().any(|start| word.starts_with(start)))
}

/// Other programs have its name, and programs that are built on it have its code.
fn is_node(program: &Path) -> bool {
    is_named(program.as_os_str(), &["node", "nodejs"])
        && Binary::open(program).is_ok_and(|binary| binary.links("_ZN4node5StartEiPPc"))
}

/// The words of a script's first line, if they are a program or else `env` and a program.
fn script_interpreter(script: &Path) -> Option<Vec<OsString>> {
    let mut start = Vec::new();
    fs::File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = String::from_utf8_lossy(&start);
    let line = line.strip_prefix("#!")?.split('\n').next()?;
    let words = Vec::from_iter(line.split(' ').filter(|word| !word.is_empty()).map(OsString::from));
    (words.len() == 1 || words.len() == 2 && is_named(&words[0], &["env"])).then_some(words)
}

/// V8 ends the process if it cannot open its map, as when another user has left one of that name.
fn can_write_map() -> bool {
    let own = std::process::id();
    let is_in_the_way = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let pid: u32 = name.to_str()?.strip_prefix("perf-")?.strip_suffix(".map")?.parse().ok()?;
        Some(pid.wrapping_sub(own) < NEAR_IDS && entry.metadata().ok()?.uid() != user_id())
    };
    let probe = map_path(own).with_extension("probe");
    fs::File::create_new(&probe).and_then(|_| fs::remove_file(&probe)).is_ok()
        && fs::read_dir("/tmp")
            .is_ok_and(|entries| !entries.flatten().filter_map(is_in_the_way).any(|is| is))
}
