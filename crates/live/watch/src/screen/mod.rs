//! The full-screen view.

mod draw;
// Public for the fuzzer alone.
#[doc(hidden)]
pub mod keys;
mod sheet;
mod state;

use std::fs::File;
use std::io::{self, Read, Stdout};
use std::os::fd::{AsFd, BorrowedFd};

use coreglass_linux::system::{News, news_of};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::layout::Size;
use state::State;

use crate::interval::Interval;
use crate::output::Choice;
use crate::{Control, Setup, Viewer};

/// It has the terminal until it is dropped.
pub struct Screen {
    /// Dropping it would complain, or panic, if the terminal had hung up.
    terminal: std::mem::ManuallyDrop<Terminal<CrosstermBackend<Stdout>>>,
    keyboard: File,
    state: State,
    size: Size,
}

fn enter() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), EnterAlternateScreen, cursor::Hide)
}

/// If it fails there is no terminal left to put right.
fn leave() {
    if terminal::is_raw_mode_enabled().unwrap_or(true) {
        let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
        let _ = terminal::disable_raw_mode();
    }
}

impl Screen {
    /// Takes over the terminal on standard input and output.
    pub fn open(choice: Choice, setup: Setup, has_colour: bool) -> io::Result<Self> {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            leave();
            earlier(panic);
        }));
        let mut screen = Self {
            terminal: std::mem::ManuallyDrop::new(Terminal::new(CrosstermBackend::new(
                io::stdout(),
            ))?),
            keyboard: io::stdin().as_fd().try_clone_to_owned()?.into(),
            state: State::new(choice, setup, has_colour),
            size: Size::default(),
        };
        enter()?;
        screen.redraw()?;
        Ok(screen)
    }

    /// Gives the terminal back, and the newest interval as a plain table.
    pub fn close(self) -> String {
        self.state.last_table()
    }

    fn draw(&mut self) -> io::Result<()> {
        let frame = self.terminal.draw(|frame| draw::all(frame, &mut self.state))?;
        self.size = frame.area.as_size();
        Ok(())
    }

    fn redraw(&mut self) -> io::Result<()> {
        let size = self.terminal.size()?;
        self.terminal.resize(size.into())?;
        self.draw()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        leave();
    }
}

impl Viewer for Screen {
    fn show(&mut self, interval: Interval) -> io::Result<()> {
        self.state.add(interval);
        if news_of(self.keyboard.as_fd()) == News::Gone { Ok(()) } else { self.draw() }
    }

    fn wants_functions(&self) -> bool {
        true
    }

    fn input(&self) -> Option<BorrowedFd<'_>> {
        Some(self.keyboard.as_fd())
    }

    fn attend(&mut self) -> io::Result<Control> {
        let mut bytes = [0; 1024];
        let length = match news_of(self.keyboard.as_fd()) {
            News::None => 0,
            News::Readable => self.keyboard.read(&mut bytes)?,
            News::Gone => return Ok(Control::Quit),
        };
        for key in keys::parse(&bytes[..length]) {
            match self.state.press(key) {
                Control::GoOn if key == keys::Key::Redraw => self.redraw()?,
                // The next key acts on what this one has brought up.
                Control::GoOn => self.draw()?,
                control => return Ok(control),
            }
        }
        if self.terminal.size()? != self.size {
            self.draw()?;
        }
        Ok(Control::GoOn)
    }

    fn set_suspended(&mut self, is_suspended: bool) -> io::Result<()> {
        if is_suspended {
            leave();
            return Ok(());
        }
        enter()?;
        self.redraw()
    }
}
