//! The SQL of a table merge. Rows are written with `UPDATE` and `INSERT` only: `REPLACE` skips the
//! triggers that keep a full-text index sound.

use std::borrow::Cow;
use std::collections::HashSet;

use anyhow::Result;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, Row, params_from_iter};

use crate::files::Digest;
use crate::manifest::{FieldType, Table};
use crate::store::database::quoted;

/// A table, seen through the columns that both sides have and that cross.
pub struct Rows<'a> {
    pub table: &'a Table,
    pub columns: Vec<String>,
}

impl Rows<'_> {
    /// Oldest first, so that of two rows with one key the newer is seen last.
    pub fn for_each(
        &self,
        connection: &Connection,
        mut visit: impl FnMut(&Row<'_>) -> Result<()>,
    ) -> Result<()> {
        let (table, newest) = (quoted(&self.table.name), quoted(&self.table.newest));
        let mut query = connection
            .prepare(&format!("SELECT {} FROM {table} ORDER BY {newest}", list(&self.columns)))?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            visit(row)?;
        }
        Ok(())
    }

    pub fn identity(&self, row: &Row<'_>) -> Digest {
        Digest::of_all((0..self.columns.len()).map(|index| match row.get_ref_unwrap(index) {
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Cow::Borrowed(bytes),
            other => Cow::Owned(format!("{other:?}").into_bytes()),
        }))
    }

    /// A row replaces only an older one, and its nulls erase nothing.
    pub fn copy(&self, from: &Connection, to: &Connection, keys: &[&str]) -> Result<()> {
        let Table { name, key, newest, reset, .. } = self.table;
        let place = |wanted: &String| {
            self.columns.iter().position(|column| column == wanted).map_or(0, |index| index + 1)
        };
        let (table, key_column, newest_column) = (quoted(name), quoted(key), quoted(newest));
        let latest = format!(
            "SELECT rowid FROM {table} WHERE {key_column} = ?{} ORDER BY {newest_column} DESC LIMIT 1",
            place(key)
        );
        let others = self.columns.iter().filter(|column| *column != key);
        let assignments: Vec<_> = others
            .map(|column| format!("{0} = coalesce(?{1}, {0})", quoted(column), place(column)))
            .collect();
        let is_older = format!("{newest_column} <= ?{}", place(newest));
        let update = format!(
            "UPDATE {table} SET {} WHERE rowid = ({latest}) AND {is_older}",
            assignments.join(", ")
        );
        let all = list(self.columns.iter().chain(reset.keys()));
        let places: Vec<_> =
            (1..=self.columns.len() + reset.len()).map(|number| format!("?{number}")).collect();
        let insert = format!(
            "INSERT INTO {table} ({all}) SELECT {} WHERE NOT EXISTS ({latest})",
            places.join(", ")
        );
        let (mut update, mut insert) = (to.prepare(&update)?, to.prepare(&insert)?);

        let keys: HashSet<&str> = keys.iter().copied().collect();
        self.for_each(from, |row| {
            if text(row, key).is_some_and(|key| keys.contains(key.as_ref())) {
                let values = values(row)?;
                update.execute(params_from_iter(&values))?;
                insert.execute(params_from_iter(
                    values.into_iter().chain(reset.values().cloned().map(Value::Text)),
                ))?;
            }
            Ok(())
        })
    }

    /// Returns how many rows went.
    pub fn delete<'k>(
        &self,
        from: &Connection,
        keys: impl Iterator<Item = &'k &'k str>,
    ) -> Result<usize> {
        let mut delete = from.prepare(&format!(
            "DELETE FROM {} WHERE {} = ?1",
            quoted(&self.table.name),
            quoted(&self.table.key)
        ))?;
        keys.map(|key| Ok(delete.execute([key])?)).sum()
    }
}

fn list<'a>(columns: impl IntoIterator<Item = &'a String>) -> String {
    columns.into_iter().map(|column| quoted(column)).collect::<Vec<_>>().join(", ")
}

fn values(row: &Row<'_>) -> rusqlite::Result<Vec<Value>> {
    (0..row.as_ref().column_count()).map(|index| row.get(index)).collect()
}

pub fn text<'a>(row: &'a Row<'_>, column: &str) -> Option<Cow<'a, str>> {
    row.get_ref(column).ok()?.as_str().ok().map(Cow::Borrowed)
}

pub fn type_of(row: &Row<'_>, column: &str) -> Option<FieldType> {
    match row.get_ref(column).ok()? {
        ValueRef::Null => None,
        ValueRef::Text(_) => Some(FieldType::String),
        ValueRef::Integer(_) | ValueRef::Real(_) => Some(FieldType::Number),
        ValueRef::Blob(_) => Some(FieldType::Any),
    }
}

pub fn column_names(connection: &Connection, table: &str) -> Result<Vec<String>> {
    let mut names = connection.prepare("SELECT name FROM pragma_table_info(?1)")?;
    Ok(names.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

/// Gives an empty database the host's tables, and the rows of those that describe the schema.
pub fn copy_schema(host: &Connection, to: &Connection, filled_tables: &[String]) -> Result<()> {
    let statements = "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL AND name NOT LIKE 'sqlite_%' \
                      ORDER BY type <> 'table', rowid";
    for statement in host.prepare(statements)?.query_map([], |row| row.get::<_, String>(0))? {
        to.execute_batch(&statement?)?;
    }
    for table in filled_tables.iter().map(|table| quoted(table)) {
        let mut all = host.prepare(&format!("SELECT * FROM {table}"))?;
        let insert =
            format!("INSERT INTO {table} VALUES ({})", vec!["?"; all.column_count()].join(", "));
        for row in all.query_map([], values)? {
            to.execute(&insert, params_from_iter(row?))?;
        }
    }
    Ok(to.pragma_update(None, "journal_mode", "WAL")?)
}
