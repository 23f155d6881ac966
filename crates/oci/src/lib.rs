//! Writes OCI image archives. The same files give the same bytes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

const MEDIA: &str = "application/vnd.oci.image";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    Copy(PathBuf),
    Text(&'static str),
    Symlink(PathBuf),
    Folder { mode: u32 },
}

/// By path, with no leading slash.
pub type Layer = BTreeMap<PathBuf, Content>;

#[derive(Debug)]
pub struct Image {
    /// Images that have a name in common become one, from which each node takes its own architecture.
    pub names: Vec<String>,
    /// amd64 or arm64.
    pub architecture: &'static str,
    pub layers: Vec<Layer>,
    /// The `config` of the image specification: `Entrypoint`, `Env` and so on.
    pub config: Value,
}

/// The files below the folder `from`, to be put below `to`.
pub fn files_below(from: &Path, to: &Path) -> Result<Layer> {
    let mut layer = Layer::new();
    for entry in fs::read_dir(from).with_context(|| format!("no {}", from.display()))? {
        let (source, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if source.is_dir() {
            layer.extend(files_below(&source, &to.join(name))?);
        } else {
            layer.insert(to.join(name), Content::Copy(source));
        }
    }
    Ok(layer)
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Changes whenever the images would, without reading their files.
pub fn fingerprint(images: &[Image]) -> Result<String> {
    let mut text = format!("{images:?}");
    for content in images
        .iter()
        .flat_map(|image| &image.layers)
        .flat_map(Layer::values)
    {
        if let Content::Copy(path) = content {
            let file = fs::metadata(path).with_context(|| format!("no {}", path.display()))?;
            text += &format!("{} {:?}", file.len(), file.modified()?);
        }
    }
    Ok(sha256(text)[..12].into())
}

pub fn write(images: &[Image], path: &Path) -> Result<()> {
    write_with(images, path, None)
}

/// Slower, and as small as a registry serves them.
pub fn write_compressed(images: &[Image], path: &Path) -> Result<()> {
    write_with(images, path, Some(Compression::default()))
}

fn write_with(images: &[Image], path: &Path, gzip: Option<Compression>) -> Result<()> {
    let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    let mut archive = Builder::new(BufWriter::new(file));
    let mut written: BTreeMap<&Layer, (Value, Value)> = BTreeMap::new();
    let (mut by_name, mut docker_index) = (BTreeMap::<&str, Vec<Value>>::new(), Vec::new());
    for image in images {
        let (mut layers, mut digests) = (Vec::new(), Vec::new());
        for layer in &image.layers {
            if !written.contains_key(layer) {
                written.insert(layer, layer_blob(&mut archive, layer, gzip)?);
            }
            let (descriptor, digest) = written[layer].clone();
            layers.push(descriptor);
            digests.push(digest);
        }
        let config = json!({
            "architecture": image.architecture,
            "os": "linux",
            "config": image.config,
            "rootfs": {"type": "layers", "diff_ids": digests},
        });
        let config = json_blob(&mut archive, "config.v1+json", &config)?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": config,
            "layers": layers,
        });
        let mut entry = json_blob(&mut archive, "manifest.v1+json", &manifest)?;
        entry["platform"] = json!({"os": "linux", "architecture": image.architecture});
        // Docker's older format has no platforms, so there a name stands for its first image.
        let is_first = |name: &&String| !by_name.contains_key(name.as_str());
        let tags = Vec::from_iter(image.names.iter().filter(is_first));
        for name in &image.names {
            by_name.entry(name).or_default().push(entry.clone());
        }
        let layers: Vec<String> = layers.iter().map(blob_path).collect();
        docker_index.push(json!({
            "Config": blob_path(&config), "RepoTags": tags, "Layers": layers,
        }));
    }
    let named = |(name, manifests)| index_entry(&mut archive, name, manifests);
    let index: Vec<Value> = by_name.into_iter().map(named).collect::<Result<_>>()?;
    let mut file = |name: &str, value: Value| {
        let text = value.to_string();
        append(&mut archive, name.as_ref(), 0o644, text.as_bytes())
    };
    file("oci-layout", json!({"imageLayoutVersion": "1.0.0"}))?;
    file(
        "index.json",
        json!({"schemaVersion": 2, "manifests": index}),
    )?;
    // For `docker load`.
    file("manifest.json", docker_index.into())?;
    Ok(archive.into_inner()?.flush()?)
}

fn index_entry(
    archive: &mut Builder<impl Write>,
    name: &str,
    manifests: Vec<Value>,
) -> Result<Value> {
    let mut entry = match &manifests[..] {
        [only] => only.clone(),
        _ => {
            let kind = "index.v1+json";
            let list = json!({"schemaVersion": 2, "mediaType": format!("{MEDIA}.{kind}"), "manifests": manifests});
            json_blob(archive, kind, &list)?
        }
    };
    entry["annotations"] = json!({
        "io.containerd.image.name": name,
        "org.opencontainers.image.ref.name": name,
    });
    Ok(entry)
}

/// Stores a layer, and returns its descriptor and the digest that it has before compression.
fn layer_blob(
    archive: &mut Builder<impl Write>,
    layer: &Layer,
    gzip: Option<Compression>,
) -> Result<(Value, Value)> {
    let tar = pack(layer)?;
    let Some(level) = gzip else {
        let descriptor = blob(archive, "layer.v1.tar", &tar)?;
        return Ok((descriptor.clone(), descriptor["digest"].clone()));
    };
    let mut encoder = GzEncoder::new(Vec::new(), level);
    encoder.write_all(&tar)?;
    let descriptor = blob(archive, "layer.v1.tar+gzip", &encoder.finish()?)?;
    Ok((descriptor, json!(format!("sha256:{}", sha256(tar)))))
}

/// Stores `bytes` and returns their descriptor.
fn blob(archive: &mut Builder<impl Write>, kind: &str, bytes: &[u8]) -> Result<Value> {
    let descriptor = json!({
        "mediaType": format!("{MEDIA}.{kind}"),
        "digest": format!("sha256:{}", sha256(bytes)),
        "size": bytes.len(),
    });
    append(archive, blob_path(&descriptor).as_ref(), 0o644, bytes)?;
    Ok(descriptor)
}

fn json_blob(archive: &mut Builder<impl Write>, kind: &str, value: &Value) -> Result<Value> {
    blob(archive, kind, value.to_string().as_bytes())
}

fn blob_path(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
}

fn pack(layer: &Layer) -> Result<Vec<u8>> {
    let mut entries = layer.clone();
    for folder in layer.keys().flat_map(|path| path.ancestors().skip(1)) {
        entries
            .entry(folder.into())
            .or_insert(Content::Folder { mode: 0o755 });
    }
    entries.remove(Path::new(""));

    let mut tar = Builder::new(Vec::new());
    for (path, content) in &entries {
        match content {
            Content::Copy(source) => {
                let bytes = fs::read(source).with_context(|| format!("no {}", source.display()))?;
                let runs = fs::metadata(source)?.mode() & 0o100 != 0;
                append(&mut tar, path, if runs { 0o755 } else { 0o644 }, &bytes)?;
            }
            Content::Text(text) => append(&mut tar, path, 0o644, text.as_bytes())?,
            Content::Symlink(target) => {
                tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)?;
            }
            Content::Folder { mode } => {
                tar.append_data(&mut header(EntryType::Directory, *mode, 0), path, &[][..])?;
            }
        }
    }
    Ok(tar.into_inner()?)
}

fn append(tar: &mut Builder<impl Write>, path: &Path, mode: u32, bytes: &[u8]) -> Result<()> {
    let mut header = header(EntryType::Regular, mode, bytes.len());
    Ok(tar.append_data(&mut header, path, bytes)?)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn images_of_one_name_are_listed_under_it_by_architecture() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let archive = folder.path().join("image.tar");
        let image = |architecture| Image {
            names: vec!["localhost/example:1".into()],
            architecture,
            layers: Vec::new(),
            config: json!({}),
        };
        write(&[image("amd64"), image("arm64")], &archive)?;
        tar::Archive::new(File::open(archive)?).unpack(&folder)?;
        let read = |path: &str| -> Value {
            serde_json::from_slice(&fs::read(folder.path().join(path)).unwrap()).unwrap()
        };
        let top = read("index.json")["manifests"].take();
        assert!(top[1].is_null());
        let list = read(&blob_path(&top[0]));
        for (at, architecture) in ["amd64", "arm64"].into_iter().enumerate() {
            let entry = &list["manifests"][at];
            let config = read(&blob_path(&read(&blob_path(entry))["config"]));
            assert_eq!(entry["platform"]["architecture"], architecture);
            assert_eq!(config["architecture"], architecture);
        }
        Ok(())
    }

    #[test]
    fn an_archive_depends_on_the_files_contents_and_not_on_their_times() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (source, archive) = (folder.path().join("file"), folder.path().join("image.tar"));
        let images = [Image {
            names: vec!["localhost/example:1".into()],
            architecture: "amd64",
            layers: vec![Layer::from([("a/b".into(), Content::Copy(source.clone()))])],
            config: json!({}),
        }];
        let build = || write(&images, &archive).and_then(|()| Ok(fs::read(&archive)?));

        fs::write(&source, "one")?;
        let (first, first_print) = (build()?, fingerprint(&images)?);
        File::open(&source)?.set_modified(UNIX_EPOCH)?;
        assert!(build()? == first);
        assert_ne!(fingerprint(&images)?, first_print);
        fs::write(&source, "two")?;
        assert!(build()? != first);
        Ok(())
    }
}
