//! `--view` and `--by`, which `report` and `diff` share.

use anyhow::Result;
use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use coreglass_query::views::{Question, VIEWS, View};

use crate::filters::Filters;
use crate::wrong_call;

#[derive(Args)]
pub struct Views {
    /// What to show
    #[arg(long, value_parser = view_parser(), default_value = VIEWS[0].name)]
    view: &'static View,
    /// What a row is; each view lists its keys, the default first
    #[arg(long, value_name = "KEY")]
    by: Option<String>,
}

fn view_parser() -> impl TypedValueParser<Value = &'static View> {
    let names = VIEWS.iter().map(|view| PossibleValue::new(view.name).help(view.about));
    let find = |name: String| VIEWS.iter().find(|view| view.name == name).ok_or("it is no view");
    PossibleValuesParser::new(names).try_map(find)
}

impl Views {
    pub fn chosen(&self, filters: &Filters) -> Result<Question> {
        let (view, keys) = (self.view, self.view.keys());
        let complaint = match self.by.as_deref().map_or(Some(view.question()), |key| view.by(key)) {
            Some(_) if view.needs_function && filters.function.is_empty() => {
                format!("--view {} needs --function NAME", view.name)
            }
            Some(question) => return Ok(question),
            None if keys.is_empty() => {
                let keyed = VIEWS.iter().filter(|view| !view.keys().is_empty());
                let names = Vec::from_iter(keyed.map(|view| view.name));
                format!("--by goes with --view {}", names.join(", "))
            }
            None => format!("for this view, --by takes one of: {}", keys.join(", ")),
        };
        Err(wrong_call(&complaint))
    }
}
