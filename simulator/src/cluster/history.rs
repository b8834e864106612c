//! What the clients have been told, and whether one order of commits explains all of it.
//!
//! Each attempt to commit reads the token of the last commit, and replaces it with its own. So the
//! attempts form a tree. Whatever is acknowledged or read is confirmed with all its ancestors, and
//! the confirmed attempts must form one chain.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use pagewake::Position;
use pagewake_recoverylog::Slot;

/// The database has a page for each of this many last commits.
pub const RING: usize = 6;

pub type Token = usize;

/// What a transaction finds in the database.
#[derive(Clone, Copy, Debug)]
pub struct Seen {
    /// How many commits there have been.
    pub number: usize,
    pub token: Token,
    pub ring_sum: usize,
}

#[derive(Clone, Copy, Default)]
struct Attempt {
    /// A client that is told that nothing was changed tries the same request again.
    request: u64,
    parent: Token,
    number: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Acknowledged {
    pub token: Token,
    pub position: Position,
    /// A true time.
    pub started_at: Duration,
    /// The commit is in this slot, or an earlier one.
    pub slot: Slot,
}

pub struct History {
    /// By token. The first stands for the empty database.
    attempts: Vec<Attempt>,
    /// By number, with the true time of the confirmation.
    chain: Vec<(Token, Duration)>,
    committed_requests: BTreeSet<u64>,
    refused: BTreeSet<Token>,
    requests: u64,
    to_repeat: Vec<u64>,
    pub acknowledged: Vec<Acknowledged>,
}

impl History {
    pub fn new() -> Self {
        Self {
            attempts: vec![Attempt::default()],
            chain: vec![(0, Duration::ZERO)],
            committed_requests: BTreeSet::new(),
            refused: BTreeSet::new(),
            requests: 0,
            to_repeat: Vec::new(),
            acknowledged: Vec::new(),
        }
    }

    pub fn attempt_after(&mut self, seen: Seen) -> Result<Token> {
        self.check_whole(seen)?;
        self.requests += 1;
        self.attempts.push(Attempt {
            request: self.to_repeat.pop().unwrap_or(self.requests),
            parent: seen.token,
            number: seen.number + 1,
        });
        Ok(self.attempts.len() - 1)
    }

    pub fn number(&self, token: Token) -> usize {
        self.attempts[token].number
    }

    pub fn refuse(&mut self, token: Token) {
        self.refused.insert(token);
        self.to_repeat.push(self.attempts[token].request);
    }

    pub fn acknowledge(&mut self, commit: Acknowledged, now: Duration) -> Result<()> {
        self.acknowledged.push(commit);
        self.confirm(commit.token, now)
    }

    pub fn observe(&mut self, seen: Seen, now: Duration) -> Result<()> {
        self.check_whole(seen)?;
        self.confirm(seen.token, now)
    }

    /// How many commits were known to be durable before a true time.
    pub fn confirmed_before(&self, time: Duration) -> usize {
        (self.chain.partition_point(|(_, at)| *at < time)).saturating_sub(1)
    }

    pub fn check_refused(&self) -> Result<()> {
        for token in &self.refused {
            let number = self.attempts[*token].number;
            ensure!(
                self.chain.get(number).is_none_or(|found| found.0 != *token),
                "refused: commit {number} is there, though its client was told that it was not"
            );
        }
        Ok(())
    }

    fn ancestry(&self, token: Token) -> impl Iterator<Item = Token> {
        let parent = |token: &Token| (*token != 0).then(|| self.attempts[*token].parent);
        std::iter::successors(Some(token), parent)
    }

    fn check_whole(&self, seen: Seen) -> Result<()> {
        let is_whole = (self.attempts.get(seen.token))
            .is_some_and(|made| made.number == seen.number)
            && self.ancestry(seen.token).take(RING).sum::<usize>() == seen.ring_sum;
        ensure!(is_whole, "prefix: no commit left the database as {seen:?}");
        Ok(())
    }

    fn confirm(&mut self, token: Token, now: Duration) -> Result<()> {
        let mut new = Vec::new();
        for token in self.ancestry(token) {
            let number = self.attempts[token].number;
            match self.chain.get(number) {
                None => new.push(token),
                Some((known, _)) if *known == token => break,
                Some(_) => {
                    bail!("lost: two different commits were acknowledged or read as {number}")
                }
            }
        }
        for token in new.into_iter().rev() {
            let Attempt {
                request, number, ..
            } = self.attempts[token];
            ensure!(
                self.committed_requests.insert(request),
                "doubled: commit {number} repeats an earlier one, whose client was told to try again"
            );
            self.chain.push((token, now));
        }
        Ok(())
    }
}
