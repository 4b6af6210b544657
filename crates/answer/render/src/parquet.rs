//! One Parquet table. Every column may hold nulls.

use std::fs::File;
use std::io;
use std::sync::Arc;

use coreglass_model::table::{Cell, Column, Type};
use coreglass_model::text::printable;
use parquet::basic::Compression;
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::parser::parse_message_type;

/// A group of rows is written once it holds about this much.
const GROUP_BYTES: usize = 32 << 20;

/// Writes one file.
pub struct Writer {
    file: SerializedFileWriter<File>,
    columns: Vec<(Type, Vec<Cell>)>,
    held_bytes: usize,
}

impl Writer {
    /// The keys must be plain words.
    pub fn new(out: File, columns: &[Column]) -> io::Result<Self> {
        let field = |Column { key, unit, .. }: &Column| match unit.stored_as() {
            Type::Text => format!("optional binary {key} (STRING);"),
            Type::Boolean => format!("optional boolean {key};"),
            Type::Integer => format!("optional int64 {key};"),
            Type::Float => format!("optional double {key};"),
            // Spark reads nothing finer than microseconds.
            Type::Timestamp => format!("optional int64 {key} (TIMESTAMP(MICROS,true));"),
        };
        let fields = String::from_iter(columns.iter().map(field));
        let schema = parse_message_type(&format!("message coreglass {{ {fields} }}"))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        Ok(Self {
            file: SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?,
            columns: columns.iter().map(|column| (column.unit.stored_as(), Vec::new())).collect(),
            held_bytes: 0,
        })
    }

    /// Adds a row, which has a cell for each column.
    pub fn push(&mut self, row: impl IntoIterator<Item = Cell>) -> io::Result<()> {
        for ((_, cells), cell) in self.columns.iter_mut().zip(row) {
            self.held_bytes +=
                size_of::<Cell>() + if let Cell::Text(text) = &cell { text.len() } else { 0 };
            cells.push(cell);
        }
        if self.held_bytes >= GROUP_BYTES { Ok(self.write_group()?) } else { Ok(()) }
    }

    fn write_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (sort, cells) in &mut self.columns {
            let Some(column) = group.next_column()? else { break };
            let cells = std::mem::take(cells);
            match sort {
                Type::Text => write::<ByteArrayType>(column, cells, text),
                Type::Integer => write::<Int64Type>(column, cells, integer),
                Type::Boolean => write::<BoolType>(column, cells, flag),
                Type::Float => write::<DoubleType>(column, cells, |cell| cell.number()),
                Type::Timestamp => {
                    write::<Int64Type>(column, cells, |cell| Some(integer(cell)? / 1000))
                }
            }?;
        }
        self.held_bytes = 0;
        group.close().map(drop)
    }

    /// Writes what is left, and the footer.
    pub fn finish(mut self) -> io::Result<()> {
        if self.held_bytes > 0 {
            self.write_group()?;
        }
        Ok(self.file.close().map(drop)?)
    }
}

fn write<T: DataType>(
    mut column: SerializedColumnWriter,
    cells: Vec<Cell>,
    convert: impl Fn(Cell) -> Option<T::T>,
) -> Result<()> {
    let values = Vec::from_iter(cells.into_iter().map(convert));
    let present = Vec::from_iter(values.iter().map(|value| i16::from(value.is_some())));
    column.typed::<T>().write_batch(
        &Vec::from_iter(values.into_iter().flatten()),
        Some(&present),
        None,
    )?;
    column.close()
}

fn text(cell: Cell) -> Option<ByteArray> {
    match cell {
        Cell::Text(text) => Some(printable(&text).as_ref().into()),
        Cell::Stack(names) => Some(crate::folded::join(&names).as_str().into()),
        _ => None,
    }
}

fn flag(cell: Cell) -> Option<bool> {
    if let Cell::Flag(flag) = cell { Some(flag) } else { None }
}

/// Only a hash has its top bit set, and that may as well be negative.
fn integer(cell: Cell) -> Option<i64> {
    match cell {
        Cell::Count(number) | Cell::Nanoseconds(number) | Cell::Bytes(number) => {
            Some(number as i64)
        }
        Cell::Id(id) => Some(id.into()),
        _ => None,
    }
}
