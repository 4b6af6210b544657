//! The profiles and logs that Valgrind would have left.

use std::io::{self, Write};

use anyhow::Result;
use coreglass_model::costs::{Costs, Counter, Sheet, Spot};
use coreglass_model::text::printable;
use coreglass_model::units::grouped;
use coreglass_query::export::callgrind::{Costed, Costing};
use coreglass_render::callgrind::{Heading, Part};
use wildmatch::WildMatch;

use super::options::{Options, Tool, file_name};
use crate::destination;

fn create(path: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    destination::write_to(Some(path.as_ref()), |out| Ok(write(out)?))
}

pub fn write(
    options: &Options,
    Costing { mut heading, processes, caveats }: Costing,
) -> Result<()> {
    use Counter::{D1mr, D1mw, DLmr, DLmw, Dr, Dw, I1mr, ILmr, Ir};
    let of_caches = match options.tool {
        Tool::Callgrind => Counter::OF_CACHES,
        Tool::Cachegrind => [I1mr, ILmr, Dr, D1mr, DLmr, Dw, D1mw, DLmw],
    };
    heading.counters = vec![Ir];
    heading.counters.extend(of_caches.into_iter().filter(|_| options.simulates_caches));
    heading
        .counters
        .extend(Counter::OF_BRANCHES.into_iter().filter(|_| options.simulates_branches));
    heading.has_addresses = options.dumps_addresses;
    let warnings = coreglass_render::caveat::all_words(&caveats);
    let mut shown = Vec::<&Costed>::new();
    for process in &processes {
        let program = process.command.split(' ').next().unwrap_or("");
        let is_skipped =
            options.skipped_children.iter().any(|pattern| WildMatch::new(pattern).matches(program));
        // Valgrind stays in a child until that runs another program.
        let follows = |parent: &&Costed| {
            Some(parent.pid) == process.parent
                && (options.traces_children && !is_skipped || parent.command == process.command)
        };
        if shown.is_empty() || shown.iter().any(follows) {
            shown.push(process);
        }
    }
    // Where files' names have no pid, those of the first process are the ones that stay.
    for process in shown.into_iter().rev() {
        let heading =
            Heading { pid: Some(process.pid), command: process.command.clone(), ..heading.clone() };
        let totals = write_profiles(options, &heading, process)?;
        let log =
            |out: &mut dyn Write| write_log(options, &heading, process, (&totals, &warnings), out);
        match &options.log_file {
            Some(pattern) => create(&file_name(pattern, process.pid)?, log)?,
            None => log(&mut io::stderr())?,
        }
    }
    Ok(())
}

/// Gives the costs of all of them.
fn write_profiles<'a>(options: &Options, heading: &Heading, process: &Costed<'a>) -> Result<Costs> {
    let (path, mut totals) = (file_name(&options.out_file, process.pid)?, Costs::default());
    let place = |spot: Spot<'a>| Spot {
        address: if options.dumps_addresses { spot.address } else { 0 },
        line: if options.dumps_lines { spot.line } else { 0 },
        ..spot
    };
    let mut sheets = Vec::new();
    for (number, dump) in (1..).zip(&process.dumps) {
        let size = if options.separates_threads { 1 } else { dump.threads.len().max(1) };
        for group in dump.threads.chunks(size) {
            let mut sheet = Sheet::default();
            group.iter().for_each(|(_, own)| sheet.merge(own, place));
            totals.merge(&sheet.totals());
            sheets.push((
                number,
                options.separates_threads.then_some(group[0].0),
                &dump.trigger[..],
                sheet,
            ));
        }
    }
    let parts = Vec::from_iter(sheets.iter().map(|&(number, thread, trigger, ref sheet)| Part {
        number,
        thread,
        trigger,
        sheet,
    }));
    if options.tool == Tool::Cachegrind {
        let mut all = Sheet::default();
        parts.iter().for_each(|part| all.merge(part.sheet, |spot| spot));
        create(&path, |out| heading.write_flat(&all, out))?;
    } else if options.combines_dumps {
        create(&path, |out| heading.write(&parts, out))?;
    } else {
        for part in &parts {
            let number =
                Some(part.number).filter(|&number| (number as usize) < process.dumps.len());
            let number = number.map(|number| format!(".{number}")).unwrap_or_default();
            let thread = part.thread.map(|thread| format!("-{thread:02}")).unwrap_or_default();
            create(&format!("{path}{number}{thread}"), |out| {
                heading.write(std::slice::from_ref(part), out)
            })?;
        }
    }
    Ok(totals)
}

/// Clients read these lines, so their words and their order are Valgrind's.
fn write_log(
    options: &Options,
    heading: &Heading,
    process: &Costed,
    (totals, warnings): (&Costs, &[String]),
    out: &mut dyn Write,
) -> io::Result<()> {
    use Counter::{Bc, Bcm, Bi, Bim, D1mr, D1mw, DLmr, DLmw, Dr, Dw, I1mr, ILmr, Ir};
    let mut lines = Vec::new();
    if !options.is_quiet {
        lines.push(format!(
            "coreglass {}, standing in for {}",
            env!("CARGO_PKG_VERSION"),
            options.tool.name()
        ));
        lines.push(format!("Command: {}", process.command));
        lines.extend(
            options
                .log_file
                .as_ref()
                .map(|_| format!("Parent PID: {}", process.parent.unwrap_or(std::process::id()))),
        );
        lines.push(String::new());
        if options.tool == Tool::Callgrind {
            let row = |text: &dyn Fn(Counter) -> String| {
                Vec::from_iter(heading.counters.iter().copied().map(text)).join(" ")
            };
            lines.push(format!("Events    : {}", row(&|counter| format!("{counter:?}"))));
            lines.extend([
                format!("Collected : {}", row(&|counter| totals[counter].to_string())),
                String::new(),
            ]);
        }
        let sums: [(&str, &[Counter]); 10] = [
            ("I   refs", &[Ir]),
            ("I1  misses", &[I1mr]),
            ("LLi misses", &[ILmr]),
            ("D   refs", &[Dr, Dw]),
            ("D1  misses", &[D1mr, D1mw]),
            ("LLd misses", &[DLmr, DLmw]),
            ("LL refs", &[I1mr, D1mr, D1mw]),
            ("LL misses", &[ILmr, DLmr, DLmw]),
            ("Branches", &[Bc, Bi]),
            ("Mispredicts", &[Bcm, Bim]),
        ];
        for (name, counters) in
            sums.into_iter().filter(|(_, counters)| heading.counters.contains(&counters[0]))
        {
            let sum = grouped(counters.iter().map(|&counter| totals[counter]).sum());
            lines.push(format!("{:<15}{sum:>15}", format!("{name}:")));
        }
    }
    lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.iter().try_for_each(|line| writeln!(out, "=={}== {}", process.pid, printable(line)))
}
