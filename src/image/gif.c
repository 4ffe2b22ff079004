/* GIF, through giflib. As in Pillow, the canvas grows to hold the first frame, and the rest of it is
 * transparent if that frame has such a colour, and else has its first. */
#include <gif_lib.h>

#include "image/raster.h"

static int read_bytes(GifFileType *gif, GifByteType *to, int n_wanted) {
    struct view *rest = gif->UserData;
    size_t n_bytes = MIN((size_t)n_wanted, rest->size);
    memcpy(to, rest->data, n_bytes);
    *rest = view_slice(*rest, n_bytes, rest->size);
    return (int)n_bytes;
}

static idem_status refuse(int code, idem_error *err) {
    const char *cause = GifErrorString(code);
    return raster_refuse("GIF", cause ? cause : "it has no frame", err);
}

static bool read_extension(GifFileType *gif, int *transparent) {
    int code;
    GifByteType *block;
    GraphicsControlBlock control;
    if (DGifGetExtension(gif, &code, &block) != GIF_OK) return false;
    if (block && code == GRAPHICS_EXT_FUNC_CODE &&
        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
        *transparent = control.TransparentColor;
    while (block)
        if (DGifGetExtensionNext(gif, &block) != GIF_OK) return false;
    return true;
}

static bool find_frame(GifFileType *gif, int *transparent) {
    for (GifRecordType record; DGifGetRecordType(gif, &record) == GIF_OK;) {
        if (record == IMAGE_DESC_RECORD_TYPE) return DGifGetImageDesc(gif) == GIF_OK;
        if (record != EXTENSION_RECORD_TYPE || !read_extension(gif, transparent)) return false;
    }
    return false;
}

static void paint(const GifFileType *gif, int index, int transparent, uint8_t *rgb) {
    const ColorMapObject *palette = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
    if (index == transparent)
        memset(rgb, 255, 3);
    else if (palette && index < palette->ColorCount)
        memcpy(rgb, &palette->Colors[index], 3);
    else
        memset(rgb, palette ? 0 : index, 3);
}

/* The indices are read into the row's start, and painted from its end. */
static bool read_row(GifFileType *gif, struct raster *raster, int y, int transparent) {
    uint8_t *row = raster->rgb + ((size_t)(gif->Image.Top + y) * raster->width + gif->Image.Left) * 3;
    if (DGifGetLine(gif, row, gif->Image.Width) != GIF_OK) return false;
    for (int x = gif->Image.Width - 1; x >= 0; x--) paint(gif, row[x], transparent, row + 3 * x);
    return true;
}

static void paint_margins(const GifFileType *gif, struct raster *raster, int transparent) {
    const GifImageDesc *frame = &gif->Image;
    for (int y = 0; y < raster->height; y++)
        for (int x = 0; x < raster->width; x++)
            if (x < frame->Left || x >= frame->Left + frame->Width || y < frame->Top ||
                y >= frame->Top + frame->Height)
                paint(gif, MAX(transparent, 0), transparent,
                      raster->rgb + ((size_t)y * raster->width + x) * 3);
}

static idem_status read_file(GifFileType *gif, struct raster *raster, idem_error *err) {
    static const struct { int first, step; } PASSES[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0, 1}};
    const GifImageDesc *frame = &gif->Image;
    int transparent = NO_TRANSPARENT_COLOR;
    if (!find_frame(gif, &transparent) || !frame->Width || !frame->Height) return refuse(gif->Error, err);
    TRY(raster_begin(raster, (uint64_t)MAX(gif->SWidth, frame->Left + frame->Width),
                     (uint64_t)MAX(gif->SHeight, frame->Top + frame->Height), err));
    if (!raster->rgb) return IDEM_OK;
    for (int pass = frame->Interlace ? 0 : 4; pass < (frame->Interlace ? 4 : 5); pass++)
        for (int y = PASSES[pass].first; y < frame->Height; y += PASSES[pass].step)
            if (!read_row(gif, raster, y, transparent)) return refuse(gif->Error, err);
    paint_margins(gif, raster, transparent);
    return IDEM_OK;
}

idem_status raster_read_gif(struct view file, struct raster *raster, idem_error *err) {
    int code = 0;
    GifFileType *gif = DGifOpen(&file, read_bytes, &code);
    if (!gif) return refuse(code, err);
    idem_status status = read_file(gif, raster, err);
    DGifCloseFile(gif, &code);
    return status;
}
