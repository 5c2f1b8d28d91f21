//! Settings files that are mirrored key by key: what is filtered out, and how a change on the host
//! is laid over the choices made in the box.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use camino::Utf8Path;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::files::{parse_toml, without_bom};
use crate::manifest::{Config, ConfigFormat};
use crate::plan::workspace::Workspace;
use crate::store::fields::{Object, json_text};

const MAX_NESTING: usize = 64;

/// An empty file is an empty table.
pub fn parse(format: ConfigFormat, bytes: &[u8]) -> Result<Value> {
    let text = std::str::from_utf8(without_bom(bytes)).context("it is not saved as UTF-8")?;
    let value = match format {
        _ if text.trim().is_empty() => Value::Object(Map::new()),
        ConfigFormat::Json => from_json(serde_json::from_str(text)?, MAX_NESTING)?,
        ConfigFormat::Toml => parse_toml("line", text)?,
    };
    ensure!(value.is_object(), "it is not a JSON object");
    Ok(value)
}

/// `Value` itself refuses the lone surrogates that JavaScript harnesses write.
fn from_json(raw: &RawValue, depth: usize) -> Result<Value> {
    ensure!(depth > 0, "it nests more than {MAX_NESTING} deep");
    Ok(match raw.get().as_bytes().first() {
        Some(b'{') => {
            let members = Object::parse(raw.get().as_bytes())?.0.into_iter();
            Value::Object(
                members
                    .map(|(key, value)| Ok((key.0.into_owned(), from_json(value, depth - 1)?)))
                    .collect::<Result<_>>()?,
            )
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(raw.get())?;
            items.into_iter().map(|item| from_json(item, depth - 1)).collect::<Result<_>>()?
        }
        _ => json_text(raw)
            .map_or_else(|| serde_json::from_str(raw.get()), |text| Ok(text.into()))?,
    })
}

pub fn print(format: ConfigFormat, value: &Value) -> Result<String> {
    Ok(match format {
        ConfigFormat::Json => serde_json::to_string_pretty(value)? + "\n",
        ConfigFormat::Toml => toml::to_string(value)?,
    })
}

pub struct Filter<'a> {
    pub config: &'a Config,
    pub workspace: &'a Workspace,
    pub home: &'a Utf8Path,
    pub extensions: bool,
}

impl Filter<'_> {
    /// Returns what was left out that the user may miss.
    pub fn apply(&self, document: &mut Value) -> BTreeSet<String> {
        let mut left_out = BTreeSet::new();
        if !self.config.only.is_empty() {
            keep_only(
                document,
                &self.config.only.iter().map(|key| key.split('.').collect()).collect::<Vec<_>>(),
            );
        }
        let mut others = Vec::new();
        for key in &self.config.workspace_keys {
            visit(document, key, &mut |table, name| {
                table.get_mut(name).into_iter().for_each(|dirs| {
                    retain(dirs, &mut |dir| {
                        self.is_own(dir) || (others.push(dir.to_owned()), false).1
                    })
                });
            });
        }
        let had_others = !others.is_empty();
        others.retain(|dir| {
            dir.starts_with('/')
                && !self.workspace.logical.starts_with(dir)
                && !self.workspace.resolved.starts_with(dir)
        });
        if self.drop_mentions(document, &others) || had_others {
            left_out.insert("other directories' entries".to_owned());
        }
        for key in &self.config.drop {
            visit(document, key, &mut |table, name| _ = table.shift_remove(name));
        }
        for key in self.config.opt_in_keys.iter().filter(|_| !self.extensions) {
            visit(document, key, &mut |table, name| {
                let is_set = table
                    .shift_remove(name)
                    .is_some_and(|value| value.as_object().is_none_or(|table| !table.is_empty()));
                left_out.extend(is_set.then(|| format!("`{name}`")));
            });
        }
        left_out
    }

    fn is_own(&self, dir: &str) -> bool {
        self.workspace.owns(dir.into()) || self.workspace.repository == dir
    }

    /// Drops the list items and keys that name another project, as permission rules do.
    fn drop_mentions(&self, value: &mut Value, others: &[String]) -> bool {
        let mut dropped = false;
        retain(value, &mut |text| {
            let is_foreign = self.mentions_another_project(text, others);
            dropped |= is_foreign;
            !is_foreign
        });
        let children: Vec<&mut Value> = match value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(table) => table.values_mut().collect(),
            _ => Vec::new(),
        };
        children
            .into_iter()
            .fold(dropped, |dropped, child| self.drop_mentions(child, others) || dropped)
    }

    fn mentions_another_project(&self, text: &str, others: &[String]) -> bool {
        let own = [&self.workspace.logical, &self.workspace.resolved, &self.workspace.repository];
        let continues_name =
            |rest: &str| rest.starts_with(|c: char| c.is_alphanumeric() || "-_.".contains(c));
        let starts_with_dir = |text: &str, dir: &str| {
            text.strip_prefix(dir).is_some_and(|rest| !continues_name(rest))
        };
        let in_home = format!("{}/", self.home);
        text.match_indices('/').map(|(at, _)| &text[at..]).any(|path| {
            let is_visible_in_home = path
                .strip_prefix(&in_home)
                .is_some_and(|rest| rest.starts_with(char::is_alphanumeric));
            let is_other =
                is_visible_in_home || others.iter().any(|dir| starts_with_dir(path, dir));
            is_other && !own.iter().any(|dir| starts_with_dir(path, dir.as_str()))
        })
    }
}

/// Keeps the strings of a list, or the keys of a table, that pass.
fn retain(value: &mut Value, passes: &mut dyn FnMut(&str) -> bool) {
    match value {
        Value::Array(items) => items.retain(|item| item.as_str().is_none_or(&mut *passes)),
        Value::Object(table) => table.retain(|key, _| passes(key)),
        _ => {}
    }
}

/// Calls `found` with each table that a dotted key leads to, and the key's last name.
fn visit(value: &mut Value, key: &str, found: &mut dyn FnMut(&mut Map<String, Value>, &str)) {
    let Some(table) = value.as_object_mut() else { return };
    let Some((first, rest)) = key.split_once('.') else { return found(table, key) };
    table
        .iter_mut()
        .filter(|(name, _)| first == "*" || *name == first)
        .for_each(|(_, child)| visit(child, rest, found));
}

fn keep_only(value: &mut Value, keys: &[Vec<&str>]) {
    let Some(table) = value.as_object_mut().filter(|_| !keys.iter().any(Vec::is_empty)) else {
        return;
    };
    table.retain(|name, child| {
        let below: Vec<_> = keys
            .iter()
            .filter(|key| key[0] == "*" || key[0] == name)
            .map(|key| key[1..].to_vec())
            .collect();
        keep_only(child, &below);
        !below.is_empty()
    });
}

/// Makes in `target` the changes that turned `before` into `now`, and leaves the rest of it alone.
pub fn carry_over(before: &Value, now: &Value, target: &mut Value) {
    match (now, &mut *target) {
        _ if before == now => {}
        (Value::Object(now), Value::Object(target)) => {
            target.retain(|key, _| now.contains_key(key) || before.get(key).is_none());
            for (key, value) in now.iter().filter(|(key, value)| before.get(key) != Some(value)) {
                carry_over(&before[key], value, target.entry(key).or_insert(Value::Null));
            }
        }
        (Value::Array(now), Value::Array(target)) if before.as_array() != Some(target) => {
            let was_there =
                |item: &Value| before.as_array().is_some_and(|before| before.contains(item));
            target.retain(|item| now.contains(item) || !was_there(item));
            let added: Vec<_> = now
                .iter()
                .filter(|item| !was_there(item) && !target.contains(item))
                .cloned()
                .collect();
            target.extend(added);
        }
        _ => *target = now.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn other_projects_and_extensions_stay_out() {
        let shop = camino::Utf8PathBuf::from("/home/u/shop");
        let workspace = Workspace {
            logical: shop.clone(),
            resolved: shop.clone(),
            repository: shop,
            shortcut: None,
        };
        let keys = |keys: &[&str]| keys.iter().map(ToString::to_string).collect();
        let config = Config {
            only: keys(&["allow", "projects.*.trust", "projects.*.mcp"]),
            workspace_keys: keys(&["projects"]),
            opt_in_keys: keys(&["projects.*.mcp"]),
            ..Config::default()
        };
        let mut document = json!({
            "account": "secret",
            "allow": ["Read(/home/u/shop/**)", "Read(/home/u/shop2/**)", "Read(/srv/b/x)", "Bash(ls)"],
            "projects": { "/home/u/shop": { "trust": true, "mcp": { "a": 1 }, "cost": 3 }, "/srv/b": { "trust": true } },
        });
        let filter = Filter {
            config: &config,
            workspace: &workspace,
            home: "/home/u".into(),
            extensions: false,
        };
        assert_eq!(filter.apply(&mut document).len(), 2);
        let expected = json!({ "allow": ["Read(/home/u/shop/**)", "Bash(ls)"], "projects": { "/home/u/shop": { "trust": true } } });
        assert_eq!(document, expected);
    }

    #[test]
    fn a_change_on_the_host_keeps_the_choices_made_in_the_box() {
        let before = json!({ "theme": "dark", "model": "a", "old": 1, "trusted": ["/x"] });
        let now = json!({ "theme": "dark", "model": "b", "trusted": ["/y"] });
        let mut in_box =
            json!({ "theme": "light", "model": "a", "old": 1, "own": 2, "trusted": ["/x", "/z"] });
        carry_over(&before, &now, &mut in_box);
        assert_eq!(
            in_box,
            json!({ "theme": "light", "model": "b", "own": 2, "trusted": ["/z", "/y"] })
        );
    }

    #[test]
    fn a_file_as_editors_save_it_is_read() {
        let value =
            parse(ConfigFormat::Json, b"\xef\xbb\xbf{\r\n \"a\": [\"\\ud83d\", 1.5, null]\r\n}")
                .unwrap();
        assert_eq!(value["a"][1], 1.5);
    }
}
