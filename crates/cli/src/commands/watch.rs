//! `coreglass watch`, which is also all that a link named `processwatch` does.

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use coreglass_analysis::mix::Grouping;
use coreglass_model::event::Arch;
use coreglass_model::units::{MILLISECOND, parse_duration};
use coreglass_watch::names::process_watch::Field;
use coreglass_watch::names::{Column, Scheme};
use coreglass_watch::output::{Choice, Format, Printer};
use coreglass_watch::prometheus::Exporter;
use coreglass_watch::screen::Screen;
use coreglass_watch::{Ending, Options, Watch};

use crate::address::{listen, parse_address};
use crate::{terminal, wrong_call};

const SHORTEST_INTERVAL_NS: u64 = 50 * MILLISECOND;

const EXAMPLES: &str = "\
Examples:
  sudo coreglass watch                    every process, on a full screen
  coreglass watch -p 4242 --by class -n 5 five plain tables of one process
  coreglass watch -c -a -i 10             Process Watch's CSV, with every category
  coreglass watch -m -f vfmadd231ps       one mnemonic
  sudo coreglass watch --prometheus 9464  counters on the loopback address

Columns are estimated percent of a process's user instructions. Called through a link named
processwatch, it prints that tool's tables in a terminal too.";

#[derive(Parser)]
#[command(name = "processwatch", about = "Show the instruction mix of every process, live")]
#[command(after_help = EXAMPLES, infer_long_args = true, args_override_self = true, max_term_width = 100)]
pub struct Arguments {
    /// The length of an interval, in seconds or such as 500ms
    #[arg(short, long, value_name = "TIME", default_value = "2", value_parser = parse_interval)]
    interval: u64,
    /// Stop after this many intervals; 0 is never
    #[arg(short, long, value_name = "COUNT", value_parser = parse_number::<u64>)]
    num_intervals: Option<u64>,
    /// Watch only these processes and their children, until the named ones end
    #[arg(short, long, value_delimiter = ',', value_parser = parse_number::<std::num::NonZeroU32>)]
    pid: Vec<std::num::NonZeroU32>,
    /// Sample once in so many instructions, or on the timer nanoseconds [default: 251 Hz, less on many CPUs]
    #[arg(short, long, value_name = "PERIOD", value_parser = parse_period)]
    sample_period: Option<u64>,
    /// Use the timer even where there are hardware counters
    #[arg(long)]
    timer: bool,
    /// Group as coreglass report does, and not by Process Watch's categories
    #[arg(long, help_heading = "Columns", value_enum, value_name = "KEY", conflicts_with_all = ["mnemonics", "extensions"])]
    by: Option<Key>,
    /// Group by Process Watch's mnemonics
    #[arg(short, long, help_heading = "Columns")]
    mnemonics: bool,
    /// Group by Process Watch's extensions
    #[arg(short, long, help_heading = "Columns")]
    extensions: bool,
    /// Show this group, or the first that starts so, or KERNEL or UNDECODED; may be repeated
    #[arg(short, long, help_heading = "Columns", value_name = "NAME", value_delimiter = ',')]
    filter: Vec<String>,
    /// Show every group
    #[arg(short, long, help_heading = "Columns")]
    all: bool,
    /// List the groups, and exit
    #[arg(short, long, help_heading = "Columns")]
    list: bool,
    /// Print plain tables in a terminal too
    #[arg(long, help_heading = "Output")]
    plain: bool,
    /// Print CSV
    #[arg(short, long, help_heading = "Output")]
    csv: bool,
    /// Print a line of JSON for each interval
    #[arg(long, help_heading = "Output", conflicts_with_all = ["csv", "plain", "debug"])]
    json: bool,
    /// Show the share of undecoded samples and how full the rings were, in place of the groups
    #[arg(short, long, help_heading = "Output")]
    debug: bool,
    /// Serve counters at /metrics, on a port of the loopback address or at HOST:PORT
    #[arg(long, help_heading = "Output", value_name = "ADDRESS", value_parser = parse_address)]
    #[arg(conflicts_with_all = ["csv", "plain", "debug", "json"])]
    prometheus: Option<SocketAddr>,
    /// Accepted for Process Watch's sake; no BTF is needed
    #[arg(short, long, value_name = "FILE")]
    btf: Option<String>,
    /// Print the version
    #[arg(short, long)]
    version: bool,
    /// Process Watch ignores these, and scripts pass it empty ones.
    #[arg(hide = true)]
    strays: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Key {
    Class,
    Width,
    Extension,
    Category,
    Mnemonic,
}

/// Scripts pass `"-n 30"` as one argument, which leaves a space before the number.
fn parse_number<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|error: T::Err| error.to_string())
}

fn parse_period(text: &str) -> Result<u64, String> {
    let period = parse_number(text)?;
    (1..1 << 40)
        .contains(&period)
        .then_some(period)
        .ok_or_else(|| "a period is from 1 to 2^40".into())
}

fn parse_interval(text: &str) -> Result<u64, String> {
    let interval_ns = parse_duration(text)?;
    (interval_ns >= SHORTEST_INTERVAL_NS)
        .then_some(interval_ns)
        .ok_or_else(|| "an interval is at least 50ms".into())
}

impl Arguments {
    /// `None` is the full screen or Prometheus.
    fn format(&self, is_process_watch: bool) -> Option<Format> {
        let is_dumb = std::env::var("TERM").is_ok_and(|name| name == "dumb");
        let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb;
        match self {
            Self { prometheus: Some(_), .. } => None,
            Self { json: true, .. } => Some(Format::Json),
            Self { csv: true, .. } => Some(Format::Csv),
            Self { debug: true, .. } => Some(Format::Debug),
            Self { plain: false, list: false, num_intervals: None, .. }
                if has_terminal && !is_process_watch =>
            {
                None
            }
            _ => Some(Format::Table),
        }
    }

    fn scheme(&self, format: Option<Format>) -> Scheme {
        match self.by {
            Some(Key::Class) => Scheme::Own(Grouping::Class),
            Some(Key::Width) => Scheme::Own(Grouping::Width),
            Some(Key::Extension) => Scheme::Own(Grouping::Extension),
            Some(Key::Category) => Scheme::Own(Grouping::Category),
            Some(Key::Mnemonic) => Scheme::Own(Grouping::Mnemonic),
            None if self.mnemonics => Scheme::Peer(Field::Mnemonic),
            None if self.extensions => Scheme::Peer(Field::Extension),
            None if matches!(format, None | Some(Format::Json)) && self.filter.is_empty() => {
                Scheme::Own(Grouping::Class)
            }
            None => Scheme::Peer(Field::Category),
        }
    }

    fn choice(&self, format: Option<Format>, is_process_watch: bool) -> Result<Choice> {
        let (scheme, arch) = (self.scheme(format), Arch::host());
        let groups =
            |names: &[&'static str]| Some(names.iter().copied().map(Column::Group).collect());
        let columns = match (scheme, format) {
            _ if self.all => groups(&scheme.names(arch)),
            _ if !self.filter.is_empty() => {
                let names = scheme.names(arch);
                let find = |filter: &String| {
                    scheme
                        .find(&names, filter)
                        .map_err(|error| wrong_call(&(error + &hint(filter))))
                };
                Some(self.filter.iter().map(find).collect::<Result<_>>()?)
            }
            (_, None | Some(Format::Json)) => None,
            (Scheme::Peer(field), _) if is_process_watch || field != Field::Mnemonic => {
                groups(field.defaults(arch))
            }
            (_, Some(Format::Csv)) => groups(&scheme.names(arch))
                .map(|columns: Vec<_>| [columns, vec![Column::Kernel, Column::Undecoded]].concat()),
            _ => None,
        };
        if self.prometheus.is_some()
            && scheme.is_by_mnemonic()
            && (self.all || self.filter.is_empty())
        {
            return Err(wrong_call(
                "there are too many mnemonics for a series each; choose some with --filter",
            ));
        }
        Ok(Choice { scheme, columns })
    }
}

/// The flag under which a name would be found.
fn hint(filter: &str) -> String {
    let flags = [
        "--by class",
        "--by width",
        "--by category",
        "--by extension",
        "--by mnemonic",
        "no --by, -e or -m",
        "-e",
        "-m",
    ];
    let has_it = |scheme: &Scheme| scheme.has_exactly(Arch::host(), filter);
    let found = Vec::from_iter(
        Scheme::ALL.into_iter().zip(flags).filter(|pair| has_it(&pair.0)).map(|pair| pair.1),
    );
    if found.is_empty() {
        String::new()
    } else {
        format!(". It is a name with {}", found.join(", or with "))
    }
}

fn list(scheme: Scheme) -> Result<()> {
    let plural = match scheme.noun() {
        "category" => "categories".into(),
        "class" => "classes".into(),
        noun => format!("{noun}s"),
    };
    Ok(writeln!(
        io::stdout(),
        "Listing all available {plural}:\n{}",
        scheme.names(Arch::host()).join("\n")
    )?)
}

pub fn run(arguments: &Arguments, is_process_watch: bool) -> Result<()> {
    if let Some(stray) =
        arguments.strays.iter().find(|stray| !stray.trim().is_empty() && !is_process_watch)
    {
        return Err(wrong_call(&format!(
            "watch starts no command, such as {stray:?}; use -p PID, or coreglass record"
        )));
    }
    let format = arguments.format(is_process_watch);
    if arguments.version {
        return Ok(writeln!(io::stdout(), "Version: coreglass {}", env!("CARGO_PKG_VERSION"))?);
    } else if arguments.list {
        return list(arguments.scheme(format));
    }
    let choice = arguments.choice(format, is_process_watch)?;
    let listener = arguments.prometheus.map(listen).transpose()?;
    let watch = Watch::start(Options {
        pids: arguments.pid.iter().map(|pid| pid.get()).collect(),
        interval_ns: arguments.interval,
        intervals: arguments.num_intervals.filter(|&count| count > 0),
        period: arguments.sample_period,
        timer_only: arguments.timer,
    })?;
    let setup = watch.setup().clone();
    let announce = || {
        terminal::say(&format!("watching {}: {}", setup.subject, setup.method));
        terminal::say_caveats(&setup.caveats);
    };
    let ending = match (listener, format) {
        (Some(listener), _) => {
            terminal::say(&format!("serving http://{}/metrics", listener.local_addr()?));
            announce();
            watch.run(&mut Exporter::start(listener, choice, &setup)?)?
        }
        (None, Some(format)) => {
            announce();
            watch.run(&mut Printer::new(format, choice, setup.clone(), terminal::say)?)?
        }
        (None, None) => {
            let mut screen =
                Screen::open(choice, setup.clone(), terminal::screen_of(&io::stdout()).styled)?;
            let ending = watch.run(&mut screen)?;
            let table = screen.close();
            if ending == Ending::TargetGone {
                write!(io::stdout(), "{table}")?;
            }
            ending
        }
    };
    if ending == Ending::TargetGone {
        terminal::say(&format!("{} has ended", setup.subject));
    }
    Ok(())
}
