//! Prepared statements.

use std::fmt;
use std::ops::{Deref, DerefMut};

use rusqlite::{CachedStatement, OptionalExtension, Params, Row};

use super::Connection;

/// A prepared statement. It dereferences to [`rusqlite::Statement`], and its own methods differ
/// from rusqlite's as [`Connection`]'s do.
///
/// Outside a transaction, `INSERT … RETURNING` commits after its last row. If you take its rows
/// with `query` or `query_map`, read them to the end, or a failed commit goes unreported.
pub struct Statement<'c> {
    connection: &'c Connection,
    prepared: Prepared<'c>,
}

enum Prepared<'c> {
    Plain(rusqlite::Statement<'c>),
    Cached(CachedStatement<'c>),
}

impl<'c> Statement<'c> {
    pub(super) fn plain(connection: &'c Connection, statement: rusqlite::Statement<'c>) -> Self {
        let prepared = Prepared::Plain(statement);
        Self {
            connection,
            prepared,
        }
    }

    pub(super) fn cached(connection: &'c Connection, statement: CachedStatement<'c>) -> Self {
        let prepared = Prepared::Cached(statement);
        Self {
            connection,
            prepared,
        }
    }

    /// As [`rusqlite::Statement::execute`].
    pub fn execute<P: Params>(&mut self, params: P) -> rusqlite::Result<usize> {
        self.connection
            .awaiting(|| self.deref_mut().execute(params))
    }

    /// As [`rusqlite::Statement::insert`].
    pub fn insert<P: Params>(&mut self, params: P) -> rusqlite::Result<i64> {
        self.connection.awaiting(|| self.deref_mut().insert(params))
    }

    /// As [`rusqlite::Statement::query_row`].
    pub fn query_row<T, P, F>(&mut self, params: P, read: F) -> rusqlite::Result<T>
    where
        P: Params,
        F: FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    {
        let (connection, writes) = (self.connection, !self.readonly());
        let mut rows = self.query(params)?;
        // The caller's function runs outside, so that a commit made in it waits as any other does.
        let first = connection.awaiting(|| rows.next())?.map(read);
        if writes {
            connection.awaiting(|| {
                while rows.next()?.is_some() {}
                Ok(())
            })?;
        }
        first.unwrap_or(Err(rusqlite::Error::QueryReturnedNoRows))
    }

    /// As [`rusqlite::Statement::exists`].
    pub fn exists<P: Params>(&mut self, params: P) -> rusqlite::Result<bool> {
        Ok(self.query_row(params, |_| Ok(())).optional()?.is_some())
    }
}

impl<'c> Deref for Statement<'c> {
    type Target = rusqlite::Statement<'c>;

    fn deref(&self) -> &Self::Target {
        match &self.prepared {
            Prepared::Plain(statement) => statement,
            Prepared::Cached(statement) => statement,
        }
    }
}

impl DerefMut for Statement<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        match &mut self.prepared {
            Prepared::Plain(statement) => statement,
            Prepared::Cached(statement) => statement,
        }
    }
}

impl fmt::Debug for Statement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
