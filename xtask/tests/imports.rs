//! The files of a product crate do not import each other in a circle. Tests and macros' arguments are not read.
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree, Visibility};

/// A path from the crate's root.
type Name = Vec<String>;

#[derive(Default)]
struct File {
    module: Name,
    children: Vec<String>,
    mentioned: Vec<Name>,
    /// Its `pub use`s.
    offered: Vec<Name>,
}

impl File {
    /// The path of another crate comes out below this module, where it leads to no other file.
    fn absolute(&self, path: &[String]) -> Name {
        let mut name = self.module.clone();
        for segment in path {
            match segment.as_str() {
                "crate" => name.clear(),
                "super" => drop(name.pop()),
                "self" => {}
                _ => name.push(segment.clone()),
            }
        }
        name
    }
}

fn leaves(tree: &UseTree) -> Vec<Name> {
    match tree {
        UseTree::Path(it) => (leaves(&it.tree).into_iter())
            .map(|rest| [vec![it.ident.to_string()], rest].concat())
            .collect(),
        UseTree::Name(it) => vec![vec![it.ident.to_string()]],
        UseTree::Rename(it) => vec![vec![it.ident.to_string()]],
        UseTree::Glob(_) => vec![vec!["*".into()]],
        UseTree::Group(it) => it.items.iter().flat_map(leaves).collect(),
    }
}

impl Visit<'_> for File {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        let is_test = |it: &syn::Attribute| {
            it.path().is_ident("cfg") && it.parse_args::<syn::Ident>().is_ok_and(|it| it == "test")
        };
        // A file with a `path` belongs to a preloaded library, and cannot import from this crate.
        let is_left_out = |it: &syn::Attribute| is_test(it) || it.path().is_ident("path");
        if item.content.is_none() && !item.attrs.iter().any(is_left_out) {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        let names = Vec::from_iter(leaves(&item.tree).iter().map(|it| self.absolute(it)));
        if !matches!(item.vis, Visibility::Inherited) {
            self.offered.extend(names.clone());
        }
        self.mentioned.extend(names);
    }

    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = Vec::from_iter(path.segments.iter().map(|it| it.ident.to_string()));
        if segments.len() > 1 {
            self.mentioned.push(self.absolute(&segments));
        }
        visit::visit_path(self, path);
    }
}

type Files = BTreeMap<Name, File>;

fn read(source: &Path, module: Name, files: &mut Files) {
    let stem = module.join("/");
    let places = match &*stem {
        "" => ["lib.rs".into(), "main.rs".into()],
        _ => [format!("{stem}.rs"), format!("{stem}/mod.rs")],
    };
    let text = places
        .iter()
        .find_map(|it| fs::read_to_string(source.join(it)).ok());
    let text = text.unwrap_or_else(|| panic!("{} has no {places:?}", source.display()));
    let mut file = File {
        module: module.clone(),
        ..File::default()
    };
    file.visit_file(&syn::parse_file(&text).unwrap());
    for child in &file.children {
        read(source, file.absolute(std::slice::from_ref(child)), files);
    }
    files.insert(module, file);
}

/// The file that defines an item. Behind a `*`, that is the one which offers it, if any does.
fn home<'a>(files: &'a Files, name: &[String]) -> &'a Name {
    let mut prefixes = (0..=name.len()).rev();
    let file = prefixes.find_map(|it| files.get(&name[..it])).unwrap();
    let Some(item) = name.get(file.module.len()) else {
        return &file.module;
    };
    let offer = |file: &'a File| file.offered.iter().find(|it| it.last() == Some(item));
    let globs = file.offered.iter().filter(|it| it.ends_with(&["*".into()]));
    let behind_globs = globs.filter_map(|it| files.get(&it[..it.len() - 1]));
    match offer(file).or_else(|| behind_globs.filter_map(offer).next()) {
        Some(original) if original != name => home(files, original),
        _ => &file.module,
    }
}

/// Each file on a circle, with those of its imports that lead back to it.
fn circles(source: &Path) -> Vec<String> {
    let mut files = Files::new();
    read(source, Name::new(), &mut files);
    let imports = |module: &Name| -> BTreeSet<&Name> {
        let homes = files[module].mentioned.iter().map(|it| home(&files, it));
        homes.filter(|it| *it != module).collect()
    };
    let imports = BTreeMap::from_iter(files.keys().map(|it| (it, imports(it))));
    let leads_to = |from: &Name, to: &Name| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            next.extend(imports[module].iter().filter(|it| seen.insert(**it)));
        }
        seen.contains(to)
    };
    let mut found = Vec::new();
    for (module, imported) in &imports {
        let back = imported.iter().filter(|it| leads_to(it, module));
        found.extend(back.map(|it| format!("{} -> {}", module.join("/"), it.join("/"))));
    }
    found
}

#[test]
fn no_product_crate_has_a_circle_of_imports() {
    let root = gpuprof_testbed::build::root();
    let libraries = fs::read_dir(root.join("crates")).unwrap();
    let others = ["cli", "crds", "node-agent", "operator", "runner"].map(|it| root.join(it));
    let mut found = BTreeMap::new();
    for folder in libraries.map(|it| it.unwrap().path()).chain(others) {
        found.insert(folder.clone(), circles(&folder.join("src")));
    }
    found.retain(|_, circles| !circles.is_empty());
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_behind_the_crates_own_exports() {
    let source = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::A; pub use b::B;"),
        ("a.rs", "pub struct A(crate::B);"),
        ("b.rs", "use super::{A}; pub struct B;"),
        ("c.rs", "use crate::A;"),
    ] {
        fs::write(source.path().join(name), text).unwrap();
    }
    assert_eq!(circles(source.path()), ["a -> b", "b -> a"]);
}
