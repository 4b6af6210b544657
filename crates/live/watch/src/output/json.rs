//! An interval as one line of JSON.

use coreglass_model::text::is_active;
use serde_json::{Map, Value, json};

use super::Choice;
use crate::Manner;
use crate::interval::{Interval, Row, ranked};
use crate::names::Column;

pub fn line(interval: &Interval, choice: &Choice, manner: &Manner) -> String {
    let row = |row: &Row| {
        let shares = row.mix.shares(choice.scheme);
        let mix: Map<_, _> = match &choice.columns {
            Some(columns) => {
                let groups = columns.iter().filter(|it| matches!(it, Column::Group(_)));
                groups.map(|&it| (it.name().into(), row.value(it, &shares).into())).collect()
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
            "kernel_samples": manner.sees_kernel.then_some(row.kernel_samples),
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
        "target": manner.subject,
        "method": manner.method,
        "by": choice.scheme.title(),
        "unit": "estimated share of decoded user instructions",
        "warnings": coreglass_render::caveat::all_words(&manner.caveats),
    "caveats": coreglass_render::json::caveats(&manner.caveats),
        "lost": interval.lost,
        "all": row(&interval.all),
        "processes": Value::from_iter(interval.rows.iter().map(row)),
    });
    // The library leaves some characters as they are that a terminal would act on.
    let escape =
        |it: char| if is_active(it) { format!("\\u{:04x}", u32::from(it)) } else { it.into() };
    text.to_string().chars().map(escape).collect::<String>() + "\n"
}
