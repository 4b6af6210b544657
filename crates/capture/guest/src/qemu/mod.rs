//! Prepares a QEMU command for profiling: finds its ELF files, and a way to follow its guest.

pub mod command;
mod feed;
mod kernel;
mod output;
mod probe;
mod run;
pub mod shared;

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use command::{Command, Counting};
use coreglass_linux::error_text;
use coreglass_model::event::{Arch, Guest, GuestKind};
use coreglass_recorder::{Error, Listener, Obstacle, Outcome, Plan, Run, Target};
use coreglass_symbols::elf::Binary;
use feed::Feed;
use output::{Goal, Output};
use probe::Qemu;

use crate::instruction_set::are_kin;
use crate::program::{Program, SymbolMap};

/// What to record, and until when.
pub struct Options {
    /// QEMU and its arguments.
    pub command: Vec<OsString>,
    /// The guest's files, besides those that the command names.
    pub elf_files: Vec<PathBuf>,
    /// A description of its kernel, in place of those that are built in.
    pub kernel: Option<PathBuf>,
    /// End the run once the guest reaches this function.
    pub stop_at: Option<String>,
    /// Keep nothing for this long, by the host's clock.
    pub delay_ns: u64,
    /// Then end the run after this long.
    pub duration_ns: Option<u64>,
    /// The most that the file may hold.
    pub max_size: u64,
    /// Write each step to the file as soon as it comes.
    pub flushes: bool,
    /// Keep every load and store.
    pub memory: bool,
    /// Keep those, and the stack pointer where QEMU gives it.
    pub stack: bool,
    /// The time of an instruction, in place of that of `-icount`.
    pub instruction_ps: Option<u64>,
    /// See [`Guest::max_nesting`].
    pub max_nesting: Option<u32>,
}

fn blocked(command: &Command, cause: impl Into<String>, fix: &str) -> Error {
    Error::Blocked {
        action: format!("profile {}", command.name()),
        obstacle: Obstacle::new(cause.into(), fix),
    }
}

/// The ELF files that the user has named and those of the command, and a machine's list of symbols.
fn find_files(
    options: &Options,
    command: &Command,
    qemu: &Qemu,
) -> Result<(Vec<Arc<Binary>>, Option<SymbolMap>), Error> {
    let (mut binaries, mut symbol_map) = (Vec::new(), None);
    for path in &options.elf_files {
        let refusal = |error| {
            blocked(
                command,
                format!("cannot read {}: {}", path.display(), error_text(&error)),
                "check --elf",
            )
        };
        match Binary::open(path) {
            Ok(binary) => binaries.push(binary),
            Err(error) if !qemu.is_system || symbol_map.is_some() => return Err(refusal(error)),
            Err(error) => {
                symbol_map =
                    Some(SymbolMap::open(path).map_err(refusal)?.ok_or_else(|| refusal(error))?)
            }
        }
    }
    binaries
        .extend(command.images(qemu.is_system).iter().filter_map(|path| Binary::open(path).ok()));
    Ok((binaries.into_iter().map(Arc::new).collect(), symbol_map))
}

fn find_arch(command: &Command, qemu: &Qemu, binaries: &[Arc<Binary>]) -> Result<Arch, Error> {
    let by_file = binaries.first().map(|binary| binary.arch());
    let arch = Command::arch(&qemu.name).or(by_file).filter(|&arch| arch != Arch::Other);
    let arch = arch.ok_or_else(|| {
        blocked(
            command,
            "its instruction set is not known",
            "guests are little-endian Arm, RISC-V or x86",
        )
    })?;
    if let Some(foreign) = binaries.iter().find(|binary| !are_kin(binary.arch(), arch)) {
        let cause = format!(
            "{} is for {}, not {}",
            foreign.path().display(),
            foreign.arch().name(),
            arch.name()
        );
        return Err(blocked(command, cause, "give the guest's own ELF file"));
    }
    Ok(by_file.unwrap_or(arch))
}

fn find_goal(
    name: &str,
    command: &Command,
    qemu: &Qemu,
    binaries: &[Arc<Binary>],
) -> Result<Goal, Error> {
    let own = |binary: &Arc<Binary>| {
        let thumb_bit = u64::from(matches!(binary.arch(), Arch::Arm | Arch::Thumb));
        binary.functions_named(name).into_iter().map(move |address| address & !thumb_bit)
    };
    let addresses = Vec::from_iter(binaries.iter().flat_map(own));
    // A process may yet load a library that has it.
    if addresses.is_empty()
        && (qemu.is_system || binaries.iter().all(|binary| !binary.has_section(".dynamic")))
    {
        let fix = "it may be inlined, or the ELF file stripped or not given; see --elf";
        return Err(blocked(command, format!("the guest has no function named {name}"), fix));
    }
    Ok(Goal { name: name.into(), addresses })
}

fn plugin_options(options: &Options, command: &Command, qemu: &Qemu) -> u32 {
    let flags = [
        (qemu.is_system && command.has_one_thread(), shared::ONE_THREAD),
        (options.memory || options.stack, shared::ACCESSES),
        (options.stack, shared::STACK_POINTER),
        (command.counting(qemu.is_system) == Counting::Off, shared::HOST_SLEEP),
        (options.flushes, shared::AT_ONCE),
    ];
    flags.into_iter().filter(|&(is_set, _)| is_set).map(|(_, flag)| flag).sum()
}

/// Runs QEMU, and records its guest into `file`.
pub fn record(
    options: &Options,
    file: File,
    listener: &mut dyn Listener,
) -> Result<Outcome, Error> {
    let command = Command::new(&options.command);
    let qemu = probe::ask(&command)?;
    if let Some(obstacle) = command.obstacle(qemu.is_system, qemu.api.is_err()) {
        return Err(Error::Blocked { action: format!("profile {}", command.name()), obstacle });
    }
    let (binaries, symbol_map) = find_files(options, &command, &qemu)?;
    let mut program = Program::new(find_arch(&command, &qemu, &binaries)?, &binaries);
    let goal = options
        .stop_at
        .as_ref()
        .map(|name| find_goal(name.trim(), &command, &qemu, &binaries))
        .transpose()?;
    (program.follows_moves, program.symbol_map) = (qemu.is_system, symbol_map);
    program.wants_variables = options.memory || options.stack;
    let by_icount = match command.counting(qemu.is_system) {
        Counting::Shift(shift) => 1000 << shift,
        _ => 0,
    };
    let found = kernel::find(options.kernel.as_deref(), &qemu, &binaries)
        .map_err(|cause| blocked(&command, cause, "check --kernel"))?;
    let followed = found
        .as_ref()
        .map(|(description, binary)| kernel::follow(description, binary, &command, &qemu));
    let (kernel, unread) = match followed.transpose() {
        Ok(kernel) => (kernel, None),
        Err(caveat) => (None, Some(caveat)),
    };
    let description = found.map(|(description, _)| description).unwrap_or_default();
    let guest = Guest {
        source: format!(
            "{}, by {}",
            qemu.title,
            if qemu.api.is_ok() { "a plugin" } else { "its log" }
        ),
        kind: if qemu.is_system { GuestKind::System } else { GuestKind::User }.into(),
        instruction_ps: options.instruction_ps.unwrap_or(by_icount),
        has_accesses: program.wants_variables,
        marks_cuts: false,
        is_imported: false,
        vectors: program.vectors(),
        max_nesting: options.max_nesting,
        kernel: kernel.iter().map(|_| description.name()).collect(),
        idle_functions: description.idle_functions(),
        low_is_urgent: description.value("urgent") == Some("low"),
    };
    let feed = match &qemu.api {
        Ok(api) => Feed::plugin(program, *api, plugin_options(options, &command, &qemu)),
        Err(cause) if guest.has_accesses => {
            return Err(blocked(
                &command,
                format!("{} {cause}", qemu.title),
                "leave out --memory and --stack",
            ));
        }
        Err(cause) => {
            listener.note(&format!("{} {cause}, so its execution log is read instead, which is some hundred times slower", qemu.title));
            Feed::log(program)
        }
    };
    let feed = feed.map_err(Error::while_trying("make room for the guest's steps"))?;
    if let (Some(shared), Some(kernel)) = (feed.shared(), &kernel) {
        shared.watch(&kernel.code);
    }
    let arguments = feed.arguments(qemu.is_system);
    let target =
        Target::Command(command.with(&Vec::from_iter(arguments.iter().map(String::as_str)), true));
    // The duration is the follower's to keep, by ending QEMU.
    let plan = Plan { target, delay_ns: options.delay_ns, duration_ns: None };
    let mut run = Run::new(&plan, &[], file, listener)?;
    run.outlasts_signals = true;
    run.recording
        .write(Target::Command(options.command.clone()).session(&run.procfs, plan.delay_ns));
    run.recording.write(guest.clone());
    unread.into_iter().for_each(|caveat| run.recording.write(caveat));
    let output = Output::new(run.recording.clone(), options.max_size, goal, kernel)
        .map_err(Error::while_trying("write the recording"))?;
    let asked_ns = Cell::new(None);
    let outcome =
        run.record(vec![Box::new(run::Follower::new(options, guest, feed, output, &asked_ns))])?;
    Ok(Outcome { exit: outcome.exit.filter(|_| asked_ns.get().is_none()), ..outcome })
}
