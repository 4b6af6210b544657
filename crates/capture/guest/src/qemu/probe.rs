//! Asks a QEMU what it is, and which version of the plugin API it takes.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::process::Stdio;

use coreglass_linux::shared::memory_file;
use coreglass_recorder::{Error, Obstacle};

use super::command::Command;

const PLUGIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plugin.so"));
/// The version that the plugin is built with, which is too new for any QEMU.
const PLACEHOLDER: u32 = 0x7c0e_61a5;
const NEWEST_API: u32 = 7;

pub struct Qemu {
    /// Such as `QEMU 7.2.15`.
    pub title: String,
    /// In user mode it says its own name.
    pub name: String,
    pub is_system: bool,
    /// The version of the plugin API, or why the plugin cannot be used.
    pub api: Result<u32, String>,
    /// Its major and minor version.
    version: [u32; 2],
}

impl Qemu {
    /// Whether the plugin can tell what a store stores; see `plugin/stores.c`.
    pub fn gives_values(&self) -> bool {
        self.api.as_ref().is_ok_and(|&api| api >= 4 || ([6, 0]..[8, 2]).contains(&self.version))
    }
}

/// A path by which our child can open one of our descriptors.
pub fn path_of(file: &impl AsRawFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// The plugin, saying that it is written for `api`.
pub fn plugin(api: u32) -> io::Result<File> {
    let mut bytes = PLUGIN.to_vec();
    let mut words = bytes.as_chunks_mut().0.iter_mut();
    let version = words.rfind(|word| **word == PLACEHOLDER.to_le_bytes());
    *version.ok_or(io::ErrorKind::InvalidData)? = api.to_le_bytes();
    let mut file = memory_file("coreglass-plugin")?;
    file.write_all(&bytes)?;
    Ok(file)
}

fn output(words: &[OsString]) -> Result<String, Error> {
    let output =
        std::process::Command::new(&words[0]).args(&words[1..]).stdin(Stdio::null()).output();
    let output = output
        .map_err(|cause| Error::Exec { program: words[0].to_string_lossy().into(), cause })?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn number_after(text: &str, words: &str) -> Option<u32> {
    text.split_once(words)?.1.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

pub fn ask(command: &Command) -> Result<Qemu, Error> {
    let text = output(&command.with(&["--version"], false))?;
    let first = text.lines().find_map(|line| {
        line.split_once(" version ").filter(|halves| halves.0.to_lowercase().starts_with("qemu"))
    });
    let (name, rest) = first.ok_or_else(|| Error::Blocked {
        action: format!("profile {}", command.name()),
        obstacle: Obstacle::new("it is not QEMU", "give a command such as qemu-system-arm; for a program of this machine, use coreglass trace"),
    })?;
    let is_system = name.ends_with("emulator");
    // QEMU's refusal says which versions it takes. It comes before any guest is set up.
    let refusal = |api| {
        let file = plugin(api).map_err(Error::while_trying("prepare the plugin"))?;
        let rest: &[&str] = if is_system {
            &["-M", "none", "-display", "none", "-S", "-kernel", "/"]
        } else {
            &["/"]
        };
        output(&command.with(&[&["-plugin", &path_of(&file)], rest].concat(), false))
    };
    let text = refusal(PLACEHOLDER)?;
    let api = match number_after(&text, "up to version ") {
        Some(api @ 1..=NEWEST_API) => Ok(api),
        Some(1..) if !refusal(NEWEST_API)?.contains("minimum version") => Ok(NEWEST_API),
        Some(api) => Err(format!("takes version {api} of the plugin API, which is unknown")),
        None if text.contains("Could not load plugin") => Err("cannot load the plugin".into()),
        None => Err("has no plugin support".into()),
    };
    let title = format!("QEMU {}", rest.split(' ').next().unwrap_or(""));
    let version =
        [number_after(&title, " "), number_after(&title, ".")].map(Option::unwrap_or_default);
    Ok(Qemu {
        title,
        version,
        name: if is_system { command.name() } else { name.into() },
        is_system,
        api,
    })
}
