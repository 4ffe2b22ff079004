/* WebP, through libwebp. A still image is an animation of one frame, which lies on a transparent canvas. */
#include <webp/decode.h>
#include <webp/demux.h>

#include "image/raster.h"

static idem_status read_frame(const WebPDemuxer *demuxer, struct raster *raster, idem_error *err) {
    WebPIterator frame;
    if (!WebPDemuxGetFrame(demuxer, 1, &frame)) return raster_refuse("WebP", "it has no frame", err);
    size_t n_bytes = (size_t)raster->height * raster->width * 4;
    size_t start = ((size_t)frame.y_offset * raster->width + frame.x_offset) * 4;
    bool is_read = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, raster->rgb + start,
                                      n_bytes - start, raster->width * 4) != NULL;
    WebPDemuxReleaseIterator(&frame);
    raster_lay_on_white(raster);
    return is_read ? IDEM_OK : raster_refuse("WebP", "its pixels cannot be decoded", err);
}

idem_status raster_read_webp(struct view file, struct raster *raster, idem_error *err) {
    WebPDemuxer *demuxer = WebPDemux(&(WebPData){(const uint8_t *)file.data, file.size});
    if (!demuxer) return raster_refuse("WebP", "its chunks do not add up", err);
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(demuxer, "EXIF", 1, &exif))
        raster->orientation =
            exif_orientation((struct view){(const char *)exif.chunk.bytes, exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
    idem_status status = raster_begin(raster, WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH),
                                      WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT), err);
    if (raster->rgb) status = read_frame(demuxer, raster, err);
    WebPDemuxDelete(demuxer);
    return status;
}
