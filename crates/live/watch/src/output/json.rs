//! An interval as one line of JSON.

use coreglass_model::text::is_active;
use serde_json::{Map, Value, json};

use super::Choice;
use crate::Setup;
use crate::interval::{Interval, Row, ranked};
use crate::names::Column;

pub fn line(interval: &Interval, choice: &Choice, setup: &Setup) -> String {
    let row = |row: &Row| {
        let shares = row.mix.shares(choice.scheme);
        let mix: Map<_, _> = match &choice.columns {
            Some(columns) => {
                let groups = columns.iter().filter(|column| matches!(column, Column::Group(_)));
                groups
                    .map(|&column| (column.name().into(), row.value(column, &shares).into()))
                    .collect()
            }
            None => ranked(shares)
                .into_iter()
                .map(|(name, share)| (name.into(), share.into()))
                .collect(),
        };
        let is_process = row.serial != 0;
        json!({
            "pid": is_process.then_some(row.pid),
            "name": row.name,
            "service": is_process.then_some(&row.service),
            "samples": row.samples,
            "kernel_samples": setup.sees_kernel.then_some(row.kernel_samples),
            "undecoded_samples": row.undecoded_samples,
            "user_ns": row.user_ns,
            "kernel_ns": row.kernel_ns,
            "mix": mix,
        })
    };
    let text = json!({
        "interval": interval.number,
        "end_unix_ns": interval.end_unix_ns,
        "duration_ns": interval.duration_ns,
        "target": setup.subject,
        "method": setup.method,
        "by": choice.scheme.title(),
        "unit": "estimated share of decoded user instructions",
        "warnings": coreglass_render::caveat::all_words(&setup.caveats),
    "caveats": coreglass_render::json::caveats(&setup.caveats),
        "lost": interval.lost,
        "all": row(&interval.all),
        "processes": Value::from_iter(interval.rows.iter().map(row)),
    });
    // The library leaves some characters as they are that a terminal would act on.
    let escape = |letter: char| {
        if is_active(letter) { format!("\\u{:04x}", u32::from(letter)) } else { letter.into() }
    };
    text.to_string().chars().map(escape).collect::<String>() + "\n"
}
