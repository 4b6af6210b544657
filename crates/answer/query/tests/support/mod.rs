//! Questions about events that are in memory.

use coreglass_model::event::Event;
use coreglass_model::table::Report;
use coreglass_query::views::Question;
use coreglass_query::{Loaded, Options, SourceSearch, Study};

/// Checks that each table has a cell for each column in every row.
pub fn ask(
    events: &mut Vec<Event>,
    options: &Options,
    question: Question,
) -> anyhow::Result<Report> {
    let loaded = Loaded::read(events, options.clone(), question.key.keeps)?;
    let report = question.ask(&mut Study::new(
        &loaded,
        &loaded.select()?,
        events,
        &SourceSearch::default(),
    ))?;
    for table in &report.tables {
        assert!(table.rows.iter().all(|row| row.len() == table.columns.len()), "{table:?}");
    }
    Ok(report)
}

/// The sum of the counts of the folded stacks.
pub fn folded_sum(events: &mut Vec<Event>, options: &Options) -> u64 {
    let loaded = Loaded::read(events, options.clone(), Question::SUMMARY.key.keeps).unwrap();
    let (selection, search, mut sum) = (loaded.select().unwrap(), SourceSearch::default(), 0);
    let mut study = Study::new(&loaded, &selection, events, &search);
    study
        .folded(&mut |stack| {
            sum += stack.count;
            Ok(())
        })
        .unwrap();
    sum
}

/// Each key of these views.
pub fn questions(views: &[&str]) -> Vec<Question> {
    coreglass_query::views::questions()
        .filter(|question| views.contains(&question.view.name))
        .collect()
}
