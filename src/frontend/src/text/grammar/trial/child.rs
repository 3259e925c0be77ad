//! The child process's side of a trial.

use std::io::{self, BufRead};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use llguidance::{Matcher, ParserFactory};

use super::{Order, write_line};
use crate::text::grammar::{brief, factory, gbnf, with_stack_for};

/// A program that is started with this argument must call [`run_trials`] and then exit.
pub const TRIAL_ARGUMENT: &str = "--try-grammars";

/// Returns as soon as the server has gone, even in the middle of a compile.
pub fn run_trials() {
    let (orders, received) = mpsc::channel::<String>();
    thread::spawn(move || {
        let mut parsers = None;
        for line in received {
            let done = with_stack_for(line.len(), || obey(&line, &mut parsers));
            _ = write_line(&mut io::stdout(), &done.err().map(|error| brief(&error)));
        }
    });
    _ = io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| orders.send(line));
}

fn obey(line: &str, parsers: &mut Option<ParserFactory>) -> Result<()> {
    match serde_json::from_str(line)? {
        Order::Vocabulary(count, kept) => {
            let mut words = vec![Vec::new(); count];
            kept.into_iter().for_each(|(id, word)| words[id] = word);
            *parsers = Some(factory(&words)?);
        }
        // Here and for the first mask, an error may be for want of the whole vocabulary.
        Order::Gbnf(source) => _ = gbnf::to_lark(&source, &|_| Some(0)),
        Order::Compile(grammar) => {
            let parser = parsers.as_ref().context("no vocabulary")?.create_parser(grammar)?;
            _ = Matcher::new(Ok(parser)).compute_mask_or_eos();
        }
    }
    Ok(())
}
