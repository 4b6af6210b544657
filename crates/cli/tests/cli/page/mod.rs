//! The page, in Chromium.

mod exploring;
mod firefox;
mod sections;
mod words;

use coreglass_testkit::browser::Browser;
use serde_json::{Value, json};

use crate::support::{Lab, Report};

/// Takes the `steps` of `browser.js` in a command's page. Whatever that shows, it must be quiet, fit each window, and have two themes.
#[track_caller]
fn visit(lab: &Lab, browser: &Browser, command: &str, steps: &[&str]) -> Value {
    lab.run(&format!("./coreglass {command} --format html -o page.html"));
    let visit = Report::parse(&browser.visit(&lab.path("page.html"), steps)).0;
    assert_eq!([&visit["complaints"], &visit["foreign"]], [&json!([]), &json!(0)], "{command}");
    let looks = list(&visit["looks"]);
    assert!(
        looks.iter().all(|look| look["overflow"] == 0 && look["namesOutOfSight"] == 0),
        "{looks:?}"
    );
    assert_ne!(looks[0]["background"], looks[3]["background"]);
    visit
}

#[track_caller]
fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn sections(visit: &Value) -> String {
    Vec::from_iter(visit["sections"].as_object().unwrap().keys().cloned()).join(", ")
}

#[track_caller]
fn assert_has(value: &Value, parts: &[&str]) {
    let shown = value.as_str().map_or(value.to_string(), str::to_owned);
    assert!(parts.iter().all(|part| shown.contains(part)), "not all of {parts:?} in {shown}");
}
