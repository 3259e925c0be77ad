//! Prints the choices of a prompt as they come: answers on stdout, reasoning on stderr.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::pin::pin;

use anyhow::Result;
use futures_util::StreamExt;

use slabserve_frontend::request::{Ending, Event, Output, TokenLogprobs};
use slabserve_frontend::service::Reply;

pub struct Printer<F> {
    /// Unless the output is a terminal, a lone answer is printed exactly and has no newline added.
    pub interactive: bool,
    /// What to say on stderr when a choice has ended.
    pub remark: F,
}

#[derive(Clone, Default)]
struct Choice {
    output: Output,
    ending: Option<Ending>,
}

impl<F: Fn(&Ending) -> Option<String>> Printer<F> {
    /// Prints the choices in turn, until they end or `stop` resolves. Returns the first one's text.
    pub async fn print(&self, replies: Vec<Reply>, stop: impl Future) -> Result<Output> {
        let mut choices = vec![Choice::default(); replies.len()];
        let ends_lines = self.interactive || choices.len() > 1;
        let mut events = pin!(Reply::interleave(replies).take_until(stop));
        let (mut current, mut is_reasoning) = (0, false);
        while let Some((index, event)) = events.next().await {
            match event {
                Event::Output(output, _) => {
                    if index == current {
                        self.write(&output, &mut is_reasoning)?;
                    }
                    choices[index].output.append(output);
                }
                Event::Finished(ending) => choices[index].ending = Some(ending),
                Event::Failed(failure) => return Err(failure.into()),
            }
            while let Some(Choice { output, ending: Some(ending) }) = choices.get(current) {
                end_reasoning(&mut is_reasoning)?;
                io::stdout().write_all(if ends_lines { b"\n" } else { b"" })?;
                let remarks = output.logprobs.iter().map(describe).chain((self.remark)(ending));
                remarks.into_iter().try_for_each(|line| writeln!(io::stderr(), "{line}"))?;
                current += 1;
                if let Some(next) = choices.get(current) {
                    self.write(&next.output, &mut is_reasoning)?;
                }
            }
        }
        if current < choices.len() {
            writeln!(io::stdout())?;
        }
        Ok(choices.swap_remove(0).output)
    }

    fn write(
        &self,
        Output { reasoning, text, .. }: &Output,
        is_reasoning: &mut bool,
    ) -> Result<()> {
        *is_reasoning |= !reasoning.is_empty();
        let is_read = self.interactive || io::stderr().is_terminal();
        write!(io::stderr(), "{}", shown(reasoning, is_read))?;
        if !text.is_empty() {
            end_reasoning(is_reasoning)?;
            write!(io::stdout(), "{}", shown(text, self.interactive))?;
        }
        Ok(io::stdout().flush()?)
    }
}

fn end_reasoning(is_reasoning: &mut bool) -> io::Result<()> {
    io::stderr().write_all(if std::mem::take(is_reasoning) { b"\n\n" } else { b"" })
}

/// Escapes control characters for a terminal, which would otherwise act on them.
pub fn shown(text: &str, interactive: bool) -> Cow<'_, str> {
    let spell = |c: char| match c {
        '\n' | '\t' => c.to_string(),
        '\r' => String::new(),
        _ if c.is_control() => c.escape_unicode().to_string(),
        _ => c.to_string(),
    };
    if interactive { text.chars().map(spell).collect() } else { text.into() }
}

fn describe(token: &TokenLogprobs) -> String {
    let candidates = [&token.chosen].into_iter().chain(&token.top);
    let cells = candidates
        .map(|each| format!("{:?} {:.4}", String::from_utf8_lossy(&each.bytes), each.logprob));
    cells.collect::<Vec<_>>().join("\t")
}

/// Whether the reader of stdout has closed the pipe, as `head` does.
pub fn reader_has_left(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
}
