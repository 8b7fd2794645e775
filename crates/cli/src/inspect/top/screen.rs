//! The terminal, for as long as `top` has it.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use os::signals::Signals;
use rustix::process::Signal;

use super::history::View;

/// The summary and the header.
const FIXED_LINES: usize = 2;
const SIGNAL_LOOK: Duration = Duration::from_millis(100);

pub struct Screen {
    /// Taken as data, so that the terminal is restored whatever ends us.
    signals: Signals,
    first_row: usize,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let screen = Self { signals: Signals::capture()?, first_row: 0 };
        terminal::enable_raw_mode()?;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }

    /// Lets the user scroll through a view for `time`. Returns false if they have had enough.
    pub fn show(&mut self, view: &View, time: Duration) -> io::Result<bool> {
        let (deadline, mut page) = (Instant::now() + time, self.draw(view)?);
        loop {
            while let Some(received) = self.signals.take()? {
                match received.signal {
                    Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT => return Ok(false),
                    _ => page = self.draw(view)?,
                }
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if event::poll(left.min(SIGNAL_LOOK))?
                && let Event::Key(key) = event::read()?
            {
                self.first_row = match key.code {
                    KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(false),
                    KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                        return Ok(false);
                    }
                    KeyCode::Down => self.first_row + 1,
                    KeyCode::Up => self.first_row.saturating_sub(1),
                    KeyCode::PageDown | KeyCode::Char(' ') => self.first_row + page,
                    KeyCode::PageUp => self.first_row.saturating_sub(page),
                    KeyCode::Home => 0,
                    KeyCode::End => view.rows.len(),
                    _ => continue,
                };
                page = self.draw(view)?;
            } else if left.is_zero() {
                return Ok(true);
            }
        }
    }

    /// Returns how many rows fit.
    fn draw(&mut self, view: &View) -> io::Result<usize> {
        let page = usize::from(terminal::size()?.1).saturating_sub(FIXED_LINES).max(1);
        self.first_row = self.first_row.min(view.rows.len().saturating_sub(page));
        let rows = &view.rows[self.first_row..view.rows.len().min(self.first_row + page)];
        let (first, last) = (self.first_row + rows.len().min(1), self.first_row + rows.len());
        let summary = format!(
            "{}   rows {first}-{last} of {}   ↑↓ scroll, q quits",
            view.summary,
            view.rows.len()
        );
        let header = format!("{:79}", view.header).reverse().to_string();

        let mut frame = Vec::new();
        for (number, line) in (0..).zip([&summary, &header].into_iter().chain(rows)) {
            queue!(frame, cursor::MoveTo(0, number), Print(line), Clear(ClearType::UntilNewLine))?;
        }
        queue!(frame, Clear(ClearType::FromCursorDown))?;
        io::stdout().write_all(&frame)?;
        io::stdout().flush().map(|()| page)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}
