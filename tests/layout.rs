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

#[test]
fn each_folder_uses_only_those_above_it_and_the_engine_does_no_io() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let table = page.split("| Folder |").nth(1).unwrap().split("\n\n").next().unwrap();
    let order: Vec<_> = table.lines().filter_map(|row| row.split('`').nth(1)).collect();

    let folders = fs::read_dir(root.join("src")).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(folders.filter(|path| path.is_dir()).count(), order.len());
    for (position, folder) in order.iter().enumerate() {
        let is_test =
            |path: &PathBuf| path.strip_prefix(root).unwrap().to_str().unwrap().contains("tests");
        for file in sources(&root.join("src").join(folder)).iter().filter(|path| !is_test(path)) {
            let code = product_code(file);
            let imports = order[position + 1..]
                .iter()
                .flat_map(|below| [format!("crate::{below}::"), format!("\n    {below}::")]);
            let io = ["tokio", "std::net", "std::fs", "::now()"].map(String::from);
            for forbidden in imports.chain(io.into_iter().filter(|_| *folder == "engine")) {
                let in_crate_imports = code
                    .split("use crate::{")
                    .skip(1)
                    .any(|list| list.split("};").next().unwrap().contains(&forbidden));
                let in_code = !forbidden.starts_with('\n') && code.contains(&forbidden);
                assert!(!in_crate_imports && !in_code, "{file:?} uses {forbidden}");
            }
        }
    }
}
