//! The order of the folders in docs/architecture.md is the order of their imports.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|kind| kind == "rs")).collect()
}

/// The code of a file, without its tests and comments.
fn product_code(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| !line.starts_with("mod tests {"));
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Words, `::` and single marks.
fn tokens(code: &str) -> Vec<&str> {
    let (mut rest, mut tokens) = (code.trim_start(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let length = if rest.starts_with("::") { 2 } else { word.max(first.len_utf8()) };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    tokens
}

/// Every path in `code`, with lists spelled out: `a::{b, c::d}` gives `a::b` and `a::c::d`.
fn paths(code: &str) -> Vec<Vec<&str>> {
    let (mut paths, mut path) = (Vec::new(), Vec::new());
    // What stands before each list that is open.
    let mut prefixes = Vec::new();
    let mut before = "";
    for token in tokens(code) {
        let goes_on = std::mem::replace(&mut before, token) == "::";
        if token == "{" && goes_on {
            prefixes.push(std::mem::take(&mut path));
        } else if token != "::" {
            if !goes_on {
                paths.push(std::mem::take(&mut path));
            }
            if token == "}" {
                prefixes.pop();
            } else if token == "*" || (token.starts_with(char::is_alphabetic) && token != "use") {
                if path.is_empty() {
                    path = prefixes.last().cloned().unwrap_or_default();
                }
                path.push(token);
            }
        }
    }
    paths.into_iter().chain([path]).filter(|path| path.len() > 1).collect()
}

/// What `path` names in the crate's root, from a module that is `depth` levels below that.
fn in_root<'a>(path: &[&'a str], depth: usize) -> Option<&'a str> {
    let up = path.iter().take_while(|&&name| name == "super").count();
    if path[0] == "crate" { Some(path[1]) } else { path.get(up).copied().filter(|_| up == depth) }
}

/// The paths in `code` that lead to a folder in `below`, or to an item that lib.rs exports from one.
fn uses_below(code: &str, depth: usize, below: &[&str]) -> Vec<String> {
    let exports = paths(include_str!("../src/lib.rs"));
    let is_exported = |name| exports.iter().any(|path| below.contains(&path[0]) && path[1] == name);
    let is_below = |name| name == "*" || below.contains(&name) || is_exported(name);
    let found = paths(code).into_iter().filter(|path| in_root(path, depth).is_some_and(is_below));
    found.map(|path| path.join("::")).collect()
}

/// The paths in `code` that lead to a socket, a clock, a disk or a process.
fn uses_io(code: &str) -> Vec<String> {
    let is_io = |path: &Vec<&str>| match path[..] {
        ["std", "net" | "fs" | "process" | "thread" | "env" | "*", ..] | [.., "now"] => true,
        ["std", "os", _, "net" | "fs" | "process", ..] => true,
        ["rustix" | "nix" | "socket2" | "rusqlite", ..] => true,
        _ => path[0].starts_with("tokio"),
    };
    paths(code).into_iter().filter(is_io).map(|path| path.join("::")).collect()
}

#[test]
fn each_folder_uses_only_those_above_it_and_the_engine_does_no_io() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let table = page.split("| Folder |").nth(1).unwrap().split("\n\n").next().unwrap();
    let order: Vec<_> = table.lines().filter_map(|row| row.split('`').nth(1)).collect();

    let src = root.join("src");
    let folders = fs::read_dir(&src).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(folders.filter(|path| path.is_dir()).count(), order.len());
    let mut faults = Vec::new();
    for (position, folder) in order.iter().enumerate() {
        for file in sources(&src.join(folder)) {
            let name = file.strip_prefix(&src).unwrap();
            if name.to_str().unwrap().contains("tests") {
                continue;
            }
            let code = product_code(&file);
            let depth = name.iter().filter(|part| *part != "mod.rs").count();
            let mut used = uses_below(&code, depth, &order[position + 1..]);
            if *folder == "engine" {
                used.extend(uses_io(&code));
            }
            faults.extend(used.iter().map(|path| format!("{} uses {path}", name.display())));
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn an_import_is_found_however_it_is_written() {
    for (code, found) in [
        ("use crate::node::Daemon;", "crate::node::Daemon"),
        ("use crate::{node::Daemon, text::quoted};", "crate::node::Daemon"),
        ("use crate::{text::{a, b}, node};", "crate::node"),
        ("use crate::{\n    text,\n    node::{self},\n};", "crate::node::self"),
        ("use crate::node as n;", "crate::node"),
        ("use crate::{Daemon, FileError};", "crate::Daemon"),
        ("use crate::*;", "crate::*"),
        ("use super::{super::node, other};", "super::super::node"),
        ("fn f() { if a { crate::node::run(super::node::A) } }", "crate::node::run"),
    ] {
        assert_eq!(uses_below(code, 2, &["node"]), [found], "{code}");
    }
    for (code, found) in [
        ("use std::{fs, mem};", "std::fs"),
        ("use std::{\n    fmt::{self, Write},\n    net::TcpStream,\n};", "std::net::TcpStream"),
        ("use {bytes::Bytes, tokio::time};", "tokio::time"),
        ("let start = wait.unwrap_or_else(Instant::now);", "Instant::now"),
        ("::std::fs::read(name)", "std::fs::read"),
    ] {
        assert_eq!(uses_io(code), [found], "{code}");
    }
}
