//! Reads the records of a damaged database from its pages, with none of its trees.
//!
//! SQLite gives up at the first bad page, and at the first bad frame of its log. The layouts are
//! those of <https://www.sqlite.org/fileformat2.html>. Any byte may be wrong, so the records are
//! only as good as their checksums.

use std::{
    collections::{HashMap, HashSet},
    io,
};

use rusqlite::types::Value;

use super::{
    file_system::StoreFile,
    folder::{DATABASE, Folder, LOG},
    format::PAGE,
};

const LOG_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;
const FRAME: u64 = FRAME_HEADER + PAGE as u64;
/// A page of the pointer map, and the pages that it has an entry for.
const PAGES_PER_MAP: u32 = PAGE as u32 / 5 + 1;
/// No record of a store is larger.
const LARGEST_RECORD: usize = 1 << 20;

const INDEX_INTERIOR: u8 = 0x02;
const INDEX_LEAF: u8 = 0x0a;
const TABLE_LEAF: u8 = 0x0d;

pub(super) struct Pages {
    database: Option<Box<dyn StoreFile>>,
    log: Option<Box<dyn StoreFile>>,
    /// Where the log has the newest version of a page.
    in_log: HashMap<u32, u64>,
    count: u32,
    free_list: HashSet<u32>,
}

pub(super) struct Record {
    /// `None` in an index, and in a table without rowids.
    pub(super) rowid: Option<i64>,
    pub(super) values: Vec<Value>,
}

impl Pages {
    pub(super) fn open(folder: &Folder) -> io::Result<Self> {
        let open = |name| match folder.files.open(&folder.join(name), false) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        };
        let in_file = folder.size(DATABASE)?.div_ceil(PAGE as u64).try_into().unwrap_or(u32::MAX);
        let mut pages = Self {
            database: open(DATABASE)?,
            log: open(LOG)?,
            in_log: HashMap::new(),
            count: in_file,
            free_list: HashSet::new(),
        };
        let frames = folder.size(LOG)?.saturating_sub(LOG_HEADER) / FRAME;
        if let Some(committed) = pages.read_log(frames) {
            // The size is written twice, and a database grows only by pages that are in the log.
            let largest = in_file.saturating_add(frames.try_into().unwrap_or(u32::MAX));
            pages.count = committed.max(number_at(&pages.page(1), 28)).min(largest);
        }
        pages.read_free_list();
        Ok(pages)
    }

    /// Takes every frame up to the last commit, and gives the number of pages after that.
    fn read_log(&mut self, frames: u64) -> Option<u32> {
        let salt_at = |offset| u64::from_be_bytes(read(self.log.as_deref(), offset));
        let salt = match salt_at(16) {
            0 => salt_at(LOG_HEADER + FRAME + 8),
            salt => salt,
        };
        let mut uncommitted = Vec::new();
        let mut count = None;
        for offset in (0..frames).map(|frame| LOG_HEADER + frame * FRAME) {
            // The frames of an earlier use of the log have a salt that differs in many bits.
            if (salt_at(offset + 8) ^ salt).count_ones() > 2 {
                continue;
            }
            let header: [u8; 8] = read(self.log.as_deref(), offset);
            uncommitted.push((number_at(&header, 0), offset + FRAME_HEADER));
            if let pages @ 1.. = number_at(&header, 4) {
                self.in_log.extend(uncommitted.drain(..));
                count = Some(pages);
            }
        }
        count
    }

    fn read_free_list(&mut self) {
        let mut trunk = number_at(&self.page(1), 32);
        while (1..=self.count).contains(&trunk) && self.free_list.insert(trunk) {
            let page = self.page(trunk);
            let leaves = (number_at(&page, 4) as usize).min(PAGE / 4 - 2);
            self.free_list.extend((0..leaves).map(|leaf| number_at(&page, 8 + 4 * leaf)));
            trunk = number_at(&page, 0);
        }
    }

    fn page(&self, number: u32) -> [u8; PAGE] {
        match self.in_log.get(&number) {
            Some(&offset) => read(self.log.as_deref(), offset),
            None if number == 0 => [0; PAGE],
            None => read(self.database.as_deref(), u64::from(number - 1) * PAGE as u64),
        }
    }

    /// Visits the records of all pages that are in use. A free page still has those that were dropped.
    pub(super) fn visit<E>(&self, mut visit: impl FnMut(Record) -> Result<(), E>) -> Result<(), E> {
        const ROOT: u8 = 1;
        const FREE: u8 = 2;
        const TREE: u8 = 5;
        let mut map = [0; PAGE];
        for number in 2..=self.count {
            let entry = ((number - 2) % PAGES_PER_MAP) as usize;
            if entry == 0 {
                map = self.page(number);
                continue;
            }
            let is_free = match map[5 * (entry - 1)] {
                FREE => true,
                ROOT | TREE => false,
                _ => self.free_list.contains(&number),
            };
            if !is_free {
                self.records_in(&self.page(number)).try_for_each(&mut visit)?;
            }
        }
        Ok(())
    }

    fn records_in<'a>(&'a self, page: &'a [u8; PAGE]) -> impl Iterator<Item = Record> + 'a {
        let (pointers, cells) = match page[0] {
            INDEX_LEAF | TABLE_LEAF => (&page[8..], u16::from_be_bytes([page[3], page[4]])),
            INDEX_INTERIOR => (&page[12..], u16::from_be_bytes([page[3], page[4]])),
            _ => (&page[..0], 0),
        };
        pointers.chunks_exact(2).take(cells.into()).filter_map(|pointer| {
            let offset = u16::from_be_bytes([pointer[0], pointer[1]]);
            self.record(page[0], page.get(offset.into()..)?)
        })
    }

    fn record(&self, kind: u8, mut cell: &[u8]) -> Option<Record> {
        if kind == INDEX_INTERIOR {
            cell = cell.get(4..)?;
        }
        let size =
            usize::try_from(varint(&mut cell)?).ok().filter(|size| *size <= LARGEST_RECORD)?;
        let rowid = if kind == TABLE_LEAF { Some(varint(&mut cell)?) } else { None };
        let in_cell = bytes_in_cell(kind, size);
        let mut payload = cell.get(..in_cell)?.to_vec();
        let mut overflow = number_at(cell, in_cell);
        while payload.len() < size {
            let page = self.page(overflow);
            payload.extend_from_slice(&page[4..]);
            overflow = number_at(&page, 0);
        }
        payload.truncate(size);
        Some(Record { rowid, values: values(&payload)? })
    }
}

/// What cannot be read comes as zeros.
fn read<const SIZE: usize>(file: Option<&dyn StoreFile>, offset: u64) -> [u8; SIZE] {
    let mut bytes = [0; SIZE];
    if let Some(file) = file {
        _ = file.read_from(offset, &mut bytes);
    }
    bytes
}

fn number_at(bytes: &[u8], offset: usize) -> u32 {
    let number = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    number.map_or(0, |number| u32::from_be_bytes(*number))
}

/// The rest of a record of `size` bytes is in overflow pages.
fn bytes_in_cell(kind: u8, size: usize) -> usize {
    let most = if kind == TABLE_LEAF { PAGE - 35 } else { (PAGE - 12) * 64 / 255 - 23 };
    let least = (PAGE - 12) * 32 / 255 - 23;
    if size <= most {
        return size;
    }
    let remainder = least + (size - least) % (PAGE - 4);
    if remainder <= most { remainder } else { least }
}

fn varint(bytes: &mut &[u8]) -> Option<i64> {
    let mut number = 0;
    for _ in 0..8 {
        let byte = *bytes.split_off_first()?;
        number = number << 7 | i64::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(number);
        }
    }
    Some(number << 8 | i64::from(*bytes.split_off_first()?))
}

fn values(payload: &[u8]) -> Option<Vec<Value>> {
    let mut rest = payload;
    let header = usize::try_from(varint(&mut rest)?).ok()?;
    let mut types = payload.get(payload.len() - rest.len()..header)?;
    let mut data = payload.get(header..)?;
    let mut values = Vec::new();
    while !types.is_empty() {
        let serial_type = usize::try_from(varint(&mut types)?).ok()?;
        values.push(match serial_type {
            0 => Value::Null,
            1..=4 => integer(data.split_off(..serial_type)?),
            5 => integer(data.split_off(..6)?),
            6 => integer(data.split_off(..8)?),
            8 => Value::Integer(0),
            9 => Value::Integer(1),
            7 | 10 | 11 => return None,
            _ if serial_type % 2 == 0 => Value::Blob(data.split_off(..serial_type / 2 - 6)?.into()),
            _ => {
                Value::Text(String::from_utf8_lossy(data.split_off(..serial_type / 2 - 6)?).into())
            }
        });
    }
    Some(values)
}

fn integer(bytes: &[u8]) -> Value {
    let sign = if bytes.first().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
    Value::Integer(bytes.iter().fold(sign, |number, byte| number << 8 | i64::from(*byte)))
}
