//! `coreglass doctor`.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use coreglass_sampler::doctor::{Capability, Diagnosis, diagnose};
use serde_json::{Value, json};

use crate::{destination, terminal};

#[derive(Args)]
pub struct Arguments {
    /// How to write it
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let diagnosis = diagnose();
    destination::write_to(None, |out| {
        Ok(match arguments.format {
            Format::Text => write_text(&diagnosis, out),
            Format::Json => coreglass_render::json::write_value(&to_json(&diagnosis), out),
        }?)
    })
}

fn write_text(diagnosis: &Diagnosis, out: &mut dyn Write) -> io::Result<()> {
    let screen = terminal::screen_of(&io::stdout());
    let mut explained = None;
    for Capability { name, purpose, status } in &diagnosis.capabilities {
        let lead = format!("{:<4}{name:<19}", if status.is_ok() { "yes" } else { "no" });
        match status {
            Ok(detail) if !detail.is_empty() => {
                screen.paragraph(out, &lead, &format!("{purpose}: {detail}"))?
            }
            _ => screen.paragraph(out, &lead, purpose)?,
        }
        // Neighbours often share a cause, which is then given once.
        if let Err(obstacle) = status {
            if explained.replace(obstacle) == Some(obstacle) {
                screen.paragraph(out, "      why: ", "as above")?;
            } else {
                screen.paragraph(out, "      why: ", &obstacle.cause)?;
                screen.paragraph(out, "      fix: ", &obstacle.fix)?;
            }
        }
    }
    writeln!(out)?;
    screen.paragraph(out, "", &format!("coreglass {}.", diagnosis.verdict))
}

fn to_json(diagnosis: &Diagnosis) -> Value {
    let row = |Capability { name, purpose, status }: &Capability| {
        json!({
            "name": name,
            "purpose": purpose,
            "available": status.is_ok(),
            "detail": status.as_ref().ok().filter(|detail| !detail.is_empty()),
            "cause": status.as_ref().err().map(|obstacle| &obstacle.cause),
            "fix": status.as_ref().err().map(|obstacle| &obstacle.fix),
        })
    };
    json!({
        "view": "doctor",
        "verdict": diagnosis.verdict,
        "rows": diagnosis.capabilities.iter().map(row).collect::<Vec<_>>(),
    })
}
