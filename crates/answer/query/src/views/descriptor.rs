//! What a view declares of itself.

use coreglass_analysis::{FlowError, Sources, Study, View as Analysis};
use coreglass_model::table::{Report, Table};

use crate::flow::AnyFlow;

/// A recording of any kind, ready for questions.
pub type AnyStudy<'s, 'a> = Study<'s, 'a, AnyFlow<'s>>;

/// One choice of `--view`.
pub struct View {
    /// As it is typed.
    pub name: &'static str,
    /// Its line in `--help`.
    pub about: &'static str,
    /// It is about the functions that `--function` names.
    pub needs_function: bool,
    /// Each choice of `--by`, the default first. A view that has no choice has one with no name.
    pub(super) keys: &'static [(&'static str, Answer)],
}

/// Where a view's tables come from.
#[derive(Clone, Copy)]
pub enum Answer {
    Analysed(Analysis),
    /// From a function that asks for stacks or code.
    Made(fn(&mut AnyStudy, &mut dyn Sources) -> Result<Vec<Table>, FlowError>),
}

/// A view with its key.
#[derive(Clone, Copy)]
pub struct Question {
    name: &'static str,
    answer: Answer,
}

impl View {
    /// The choices of `--by`, the default first.
    pub fn keys(&self) -> Vec<&'static str> {
        self.keys.iter().map(|&(key, _)| key).filter(|key| !key.is_empty()).collect()
    }

    /// With this key or else the default, unless it has no such key.
    pub fn by(&self, wanted: Option<&str>) -> Option<Question> {
        let is_wanted = |key: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(key));
        let &(_, answer) = self.keys.iter().find(|(key, _)| is_wanted(key))?;
        Some(Question { name: self.name, answer })
    }
}

impl Question {
    /// What is asked by default.
    pub const SUMMARY: Self = Self { name: "summary", answer: Answer::Analysed(Analysis::Summary) };

    /// The analysis that answers it, if one does so by itself. Only those can be compared.
    pub fn analysis(&self) -> Option<Analysis> {
        if let Answer::Analysed(analysis) = self.answer { Some(analysis) } else { None }
    }

    /// Whether it asks for the top of every view.
    pub fn is_summary(&self) -> bool {
        self.analysis() == Some(Analysis::Summary)
    }

    pub(crate) fn ask(
        &self,
        study: &mut AnyStudy,
        sources: &mut dyn Sources,
    ) -> Result<Report, FlowError> {
        match self.answer {
            Answer::Analysed(analysis) => study.report(analysis),
            Answer::Made(make) => {
                let tables = make(study, sources)?;
                study.report_of(self.name, tables)
            }
        }
    }
}
