//! Merges the rows of one SQLite table. The host's database is written in place, in a transaction.
//! The box's is only ever opened as a private copy.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use camino::Utf8Path;
use rusqlite::{Connection, Row, TransactionBehavior};

use super::admit::{Crossing, Wants};
use super::keyed::{Moves, Record, Records};
use super::rows::{Rows, column_names, copy_schema, text, type_of};
use super::{Job, Pass};
use crate::error::one_line;
use crate::files::write_step;
use crate::manifest::Table;
use crate::plan::workspace::resolve;
use crate::store::database;
use crate::store::records::{Names, shape_fault};

const MAX_BOX_ROWS: usize = 500_000;

impl Job<'_> {
    pub(super) fn merge_table(&self, pass: &mut Pass) -> Result<()> {
        let table = self.merge.table.as_ref().context("the manifest gives no table")?;
        let (work, [on_host, in_box]) = (self.syncer.work_dir(), pass.stamps);
        let mut with_host = |host: &Connection| match in_box {
            Some(_) => database::read(&self.boxed.tree, &self.boxed.name, &work, |boxed| {
                self.merge_rows(table, host, Some(boxed), pass)
            }),
            None if table.create.is_none() && table.schema_tables.is_empty() => Ok(()),
            None => self.merge_rows(table, host, None, pass),
        };
        match (on_host, &table.create) {
            (Some(_), _) => database::read(&self.host.tree, &self.host.name, &work, with_host),
            (None, Some(create)) => with_host(&created(Connection::open_in_memory()?, create)?),
            (None, None) => Ok(()),
        }
    }

    fn merge_rows(
        &self,
        table: &Table,
        host: &Connection,
        boxed: Option<&Connection>,
        pass: &mut Pass,
    ) -> Result<()> {
        let mut columns = self.columns(table, host, "host")?;
        let blank = table
            .create
            .as_ref()
            .filter(|_| boxed.is_none())
            .map(|create| created(Connection::open_in_memory()?, create))
            .transpose()?;
        if let Some(in_box) =
            boxed.or(blank.as_ref()).map(|boxed| self.columns(table, boxed, "box")).transpose()?
        {
            columns.retain(|column| in_box.contains(column));
        }
        let rows = Rows { table, columns };
        let box_records = boxed
            .map(|boxed| self.box_records(&rows, boxed, pass))
            .transpose()?
            .unwrap_or_default();
        let (mut host_records, mut wants) = (Records::new(), Wants::new(self));
        rows.for_each(host, |row| {
            let (key, record) = self.record(&rows, row);
            if box_records.contains_key(&key) || wants.crossing(&record.names)? != Crossing::Never {
                host_records.insert(key, record);
            }
            Ok(())
        })?;
        let moves = self.plan(&host_records, &box_records, pass)?;
        if let Some(boxed) = boxed.filter(|_| !moves.to_host.is_empty()) {
            self.write_host(&rows, boxed, &moves.to_host, pass)?;
        }
        if pass.wrote_box {
            self.boxed.replace(pass.stamps[1], |staged| {
                self.write_box(&rows, host, boxed.is_some(), &moves, staged)
            })?;
        }
        Ok(())
    }

    /// The columns that cross, if the table has all that the merge needs.
    fn columns(&self, table: &Table, connection: &Connection, side: &str) -> Result<Vec<String>> {
        let mut columns = column_names(connection, &table.name)
            .map_err(|error| self.mismatch(side, one_line(&error)))?;
        match self.merge.needed_columns().find(|column| !columns.contains(column)) {
            Some(_) if columns.is_empty() => {
                return Err(self.mismatch(side, format!("it has no table `{}`", table.name)));
            }
            Some(column) => {
                return Err(
                    self.mismatch(side, format!("table `{}` has no column `{column}`", table.name))
                );
            }
            None => {}
        }
        columns.retain(|column| !table.omit.contains(column) && !table.reset.contains_key(column));
        Ok(columns)
    }

    fn box_records(&self, rows: &Rows<'_>, boxed: &Connection, pass: &mut Pass) -> Result<Records> {
        let mut records = Records::new();
        rows.for_each(boxed, |row| {
            ensure!(
                records.len() < MAX_BOX_ROWS,
                "the box's table has more than {MAX_BOX_ROWS} rows"
            );
            let (key, mut record) = self.record(rows, row);
            if let Some(fault) = shape_fault(self.merge, |column| type_of(row, column)) {
                self.leave_out_or_fail(pass, fault)?;
                record.names = Names::default();
            }
            // A row that points elsewhere would make the host's harness open a file of the box's choice.
            if rows
                .table
                .conversation_path
                .as_ref()
                .is_some_and(|column| !self.is_path_of(text(row, column), &record.names))
            {
                record.names = Names::default();
            }
            records.insert(key, record);
            Ok(())
        })?;
        Ok(records)
    }

    fn is_path_of(&self, path: Option<Cow<'_, str>>, names: &Names<'_>) -> bool {
        let (harness, path) = (self.syncer.harness, path.unwrap_or_default());
        let inside = |store: &Utf8Path| Utf8Path::new(&path).strip_prefix(store).ok();
        inside(harness.store()).or_else(|| inside(&resolve(harness.store()))).is_some_and(|path| {
            let mut mains = harness
                .manifest
                .parts
                .iter()
                .filter(|part| part.main && part.path.depth() == path.iter().count());
            !path.iter().any(|name| name == "..")
                && mains.any(|part| {
                    part.path
                        .match_start(path.as_str())
                        .is_some_and(|found| found.id == names.conversation.as_deref())
                })
        })
    }

    fn record(&self, rows: &Rows<'_>, row: &Row<'_>) -> (String, Record) {
        let record = Record {
            identity: rows.identity(row),
            names: Names::read(self.merge, |column| text(row, column)).into_owned(),
            newness: Some(row.get(rows.table.newest.as_str()).unwrap_or(0.0)),
        };
        (text(row, &rows.table.key).unwrap_or_default().into_owned(), record)
    }

    fn write_host(
        &self,
        rows: &Rows<'_>,
        boxed: &Connection,
        keys: &[&str],
        pass: &Pass,
    ) -> Result<()> {
        let _lock = self.lock_host()?;
        if let (None, Some(create)) = (pass.stamps[0], &rows.table.create) {
            self.host.replace(None, |staged| {
                created(database::open_private(staged)?, create).map(drop)
            })?;
        }
        let mut host = self.host.open_database()?;
        let transaction = host.transaction_with_behavior(TransactionBehavior::Immediate)?;
        rows.copy(boxed, &transaction, keys)?;
        write_step();
        transaction.commit()?;
        write_step();
        Ok(())
    }

    fn write_box(
        &self,
        rows: &Rows<'_>,
        host: &Connection,
        exists: bool,
        moves: &Moves<'_>,
        staged: &Utf8Path,
    ) -> Result<()> {
        if exists {
            database::snapshot(&self.boxed.tree, &self.boxed.name, staged)?;
        }
        let mut copy = database::open_private(staged)?;
        match &rows.table.create {
            _ if exists => {}
            Some(create) => copy.execute_batch(create)?,
            None => copy_schema(host, &copy, &rows.table.schema_tables)?,
        }
        // A lent conversation's words must not stay behind in free pages.
        copy.pragma_update(None, "secure_delete", true)?;
        let transaction = copy.transaction()?;
        // Deleted and inserted, as an update would keep a value that the host has cleared.
        let deleted = rows.delete(&transaction, moves.out_of_box.iter().chain(&moves.to_box))?;
        rows.copy(host, &transaction, &moves.to_box)?;
        if let Some(repair) = rows.table.after_delete.as_ref().filter(|_| deleted > 0) {
            transaction.execute_batch(repair)?;
        }
        Ok(transaction.commit()?)
    }
}

fn created(connection: Connection, create: &str) -> Result<Connection> {
    connection.execute_batch(create).context("the manifest's `create` fails").map(|()| connection)
}
