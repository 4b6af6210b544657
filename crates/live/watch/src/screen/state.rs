//! What the screen shows, and what each key does to that.

use std::collections::VecDeque;
use std::rc::Rc;

use super::keys::Key;
use super::sheet::{Field, Sheet, matches};
use crate::functions::{Function, Namer};
use crate::interval::{Interval, Row, Shares, ranked};
use crate::names::{Column, Kinds, Scheme, heading};
use crate::output::{Choice, plain_table};
use crate::{Control, Setup};

const HISTORY: usize = 30;
/// Where many short processes run, the history is cut to so many rows in all.
const MAX_ROWS: usize = 4000;
const PAGE: usize = 10;

type History = VecDeque<Rc<Interval>>;

/// The functions of one process.
pub struct Detail {
    serial: u64,
    pub title: String,
    namer: Namer,
    /// With the number of the interval that they are of.
    functions: Option<(u64, Vec<Function>)>,
    /// What to go back to.
    filter_before: String,
}

/// What is being typed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prompt {
    Rows,
    Columns,
}

pub struct State {
    pub setup: Setup,
    pub has_colour: bool,
    /// What the command line asked for.
    choice: Choice,
    pub scheme: Scheme,
    live: History,
    /// While paused: the history as it was, and how many of its intervals to leave off its end.
    pub paused: Option<(History, usize)>,
    pub sort: Field,
    pub is_reversed: bool,
    pub row_filter: String,
    pub column_filter: String,
    pub prompt: Option<Prompt>,
    pub shows_help: bool,
    pub detail: Option<Detail>,
    /// The selected line, and in the list of processes whose it is.
    pub cursor: usize,
    pub selected: u64,
    pub is_selection_idle: bool,
    /// The serial numbers and fields of the last sheet.
    shown: (Vec<u64>, Vec<Field>),
    kinds: Kinds,
}

impl State {
    pub fn new(choice: Choice, setup: Setup, has_colour: bool) -> Self {
        Self {
            setup,
            has_colour,
            scheme: choice.scheme,
            choice,
            live: History::new(),
            paused: None,
            sort: Field::Amount,
            is_reversed: false,
            row_filter: String::new(),
            column_filter: String::new(),
            prompt: None,
            shows_help: false,
            detail: None,
            cursor: 0,
            selected: 0,
            is_selection_idle: false,
            shown: Default::default(),
            kinds: Kinds::default(),
        }
    }

    pub fn add(&mut self, interval: Interval) {
        self.live.push_back(Rc::new(interval));
        let rows =
            |history: &History| history.iter().map(|interval| interval.rows.len()).sum::<usize>();
        while self.live.len() > HISTORY || (self.live.len() > 2 && rows(&self.live) > MAX_ROWS) {
            self.live.pop_front();
        }
    }

    /// Oldest first, up to the one that is shown.
    pub fn history(&self) -> Vec<Rc<Interval>> {
        let (history, back) =
            self.paused.as_ref().map_or((&self.live, 0), |paused| (&paused.0, paused.1));
        history.iter().take(history.len() - back).cloned().collect()
    }

    /// Of the last whole interval, in 80 columns.
    pub fn last_table(&self) -> String {
        let Some(interval) =
            self.live.iter().rev().take(2).max_by_key(|interval| interval.duration_ns)
        else {
            return String::new();
        };
        let groups = self.groups(std::slice::from_ref(interval)).into_iter().take(3);
        plain_table(
            interval,
            &Choice {
                scheme: self.scheme,
                columns: Some(groups.chain([Column::Kernel]).collect()),
            },
        )
    }

    /// Ranked over the whole history, so that they keep their places.
    fn groups(&self, history: &[Rc<Interval>]) -> Vec<Column> {
        let mut groups = self
            .choice
            .columns
            .clone()
            .filter(|_| self.scheme == self.choice.scheme)
            .unwrap_or_else(|| {
                let (serial, mut sums) =
                    (self.detail.as_ref().map_or(0, |detail| detail.serial), Shares::new());
                for row in history.iter().filter_map(|interval| row_of(interval, serial)) {
                    let shares = row.mix.shares_of(1.0, self.scheme);
                    shares
                        .into_iter()
                        .for_each(|(name, count)| *sums.entry(name).or_default() += count);
                }
                ranked(sums).into_iter().map(|(name, _)| Column::Group(name)).collect()
            });
        groups.retain(|group| {
            *group != Column::Kernel
                && matches(&self.column_filter, [group.name(), heading(group.name())])
        });
        groups
    }

    /// `None` before the first interval has ended.
    pub fn sheet(&mut self) -> Option<Sheet> {
        let history = self.history();
        let (interval, groups) = (history.last()?, self.groups(&history));
        let mut sheet = match &mut self.detail {
            None => Sheet::of_processes(interval, self.scheme, groups, &self.row_filter),
            Some(Detail { serial, namer, functions, .. }) => {
                let idle = Row::default();
                let row = row_of(interval, *serial).unwrap_or(&idle);
                functions.take_if(|known| known.0 != interval.number);
                let find =
                    || (interval.number, namer.functions(row, interval.scale, &mut self.kinds));
                Sheet::of_functions(
                    row,
                    &functions.get_or_insert_with(find).1,
                    self.scheme,
                    groups,
                    &self.row_filter,
                )
            }
        };
        if !sheet.fields.contains(&self.sort) {
            self.sort = Field::Amount;
        }
        sheet.sort(self.sort, self.is_reversed);
        self.shown = (sheet.lines.iter().map(|line| line.serial).collect(), sheet.fields.clone());
        // A process that is missing from an interval stays selected, for when it comes back.
        let followed = self.shown.0.iter().position(|&shown| shown == self.selected);
        self.is_selection_idle = followed.is_none() && self.detail.is_none();
        self.cursor = followed
            .filter(|_| self.detail.is_none())
            .unwrap_or(self.cursor)
            .min(sheet.lines.len() - 1);
        Some(sheet)
    }

    fn move_to(&mut self, line: usize) {
        self.cursor = line.min(self.shown.0.len().saturating_sub(1));
        if self.detail.is_none() {
            self.selected = self.shown.0.get(self.cursor).copied().unwrap_or(0);
        }
    }

    pub fn press(&mut self, key: Key) -> Control {
        match (key, self.prompt) {
            (Key::Interrupt, _) | (Key::Character('q'), None) => return Control::Quit,
            (Key::Suspend, _) => return Control::Suspend,
            _ if self.shows_help => self.shows_help = false,
            (_, Some(prompt)) => self.edit(prompt, key),
            (Key::Up | Key::Character('k'), _) => self.move_to(self.cursor.saturating_sub(1)),
            (Key::Down | Key::Character('j'), _) => self.move_to(self.cursor + 1),
            (Key::PageUp, _) => self.move_to(self.cursor.saturating_sub(PAGE)),
            (Key::PageDown, _) => self.move_to(self.cursor + PAGE),
            (Key::Home, _) => self.move_to(0),
            (Key::End, _) => self.move_to(usize::MAX),
            (Key::Left | Key::Character('h' | '<'), _) => self.move_sort(-1),
            (Key::Right | Key::Character('l' | '>'), _) => self.move_sort(1),
            (Key::Character('r'), _) => self.is_reversed ^= true,
            (Key::Character('g'), _) => self.regroup(1),
            (Key::Character('G'), _) => self.regroup(Scheme::ALL.len() - 1),
            (Key::Character('/'), _) => self.prompt = Some(Prompt::Rows),
            (Key::Character('c'), _) => self.prompt = Some(Prompt::Columns),
            (Key::Character('?'), _) => self.shows_help = true,
            (Key::Character('p' | ' '), _) => {
                self.paused = self.paused.is_none().then(|| (self.live.clone(), 0))
            }
            (Key::Character('['), _) => self.step(1),
            (Key::Character(']'), _) => self.step(-1),
            (Key::Enter, _) if self.detail.is_none() => self.open_detail(),
            (Key::Enter | Key::Escape | Key::Backspace, _) => match self.detail.take() {
                Some(detail) => self.row_filter = detail.filter_before,
                None => (self.row_filter, self.column_filter) = Default::default(),
            },
            _ => {}
        }
        Control::GoOn
    }

    fn edit(&mut self, prompt: Prompt, key: Key) {
        let text =
            if prompt == Prompt::Rows { &mut self.row_filter } else { &mut self.column_filter };
        match key {
            Key::Character(character) => text.push(character),
            Key::Backspace => _ = text.pop(),
            Key::Escape => (*text, self.prompt) = Default::default(),
            _ => self.prompt = None,
        }
    }

    fn move_sort(&mut self, step: isize) {
        let place = self.shown.1.iter().position(|&field| field == self.sort).unwrap_or(0);
        self.sort = *self.shown.1.get(place.saturating_add_signed(step)).unwrap_or(&self.sort);
    }

    fn regroup(&mut self, step: usize) {
        self.scheme = Scheme::ALL[(self.scheme.index() + step) % Scheme::ALL.len()];
        self.column_filter.clear();
    }

    fn step(&mut self, back: isize) {
        let (history, place) = self.paused.get_or_insert_with(|| (self.live.clone(), 0));
        *place = place.saturating_add_signed(back).min(history.len().saturating_sub(1));
    }

    /// On the line of all together it takes the first process.
    fn open_detail(&mut self) {
        self.move_to(self.cursor.max(1));
        let history = self.history();
        let row = history.last().and_then(|interval| row_of(interval, self.selected));
        if let Some(Row { serial: serial @ 1.., name, pid, .. }) = row {
            let (title, filter_before) =
                (format!("{name} ({pid})"), std::mem::take(&mut self.row_filter));
            self.detail = Some(Detail {
                serial: *serial,
                title,
                namer: Namer::new(),
                functions: None,
                filter_before,
            });
            self.cursor = 0;
        }
    }
}

pub fn row_of(interval: &Interval, serial: u64) -> Option<&Row> {
    interval.all_rows().find(|row| row.serial == serial)
}
